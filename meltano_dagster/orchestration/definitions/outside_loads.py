"""The sensor of outside runs, which reports what Meltano or our command line loaded and built."""

import heapq
import json
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import accumulate, groupby
from operator import itemgetter, or_

import dagster as dg
import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from meltano_dagster.dbt.commands import dbt_plugins
from meltano_dagster.errors import StorageError
from meltano_dagster.load.request import route_of
from meltano_dagster.orchestration.definitions.ordered_job import ordered_job, ordered_step
from meltano_dagster.orchestration.execution.dbt_steps import is_of_the_asset, node_events
from meltano_dagster.orchestration.execution.history import ENDED_AT, AssetHistory, tagged
from meltano_dagster.orchestration.execution.plain_runs import PlainRuns, earlier_builds
from meltano_dagster.orchestration.execution.results import AssetEvent, PairEvents, whence
from meltano_dagster.orchestration.execution.step import TRIGGER, as_failure
from meltano_dagster.orchestration.internals import store_ended_run, store_failed_run
from meltano_dagster.orchestration.names import digest, sanitized
from meltano_dagster.orchestration.project import DbtGraph, ProjectAssets
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.pairs import pair_key
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.results import (
    BuildResult,
    LoadResult,
    Result,
    is_under_way,
    opened,
)
from meltano_dagster.runtime.workspace import Workspace

# A tick has a minute, and Dagster takes about 10 ms to store one of an asset's few events.
_ASSETS_PER_TICK = 1000
_CURSOR_FORMAT = 3
_JOB = "outside_dagster"

_Entry = tuple[int, Result]


def outside_loads_name(project_assets: ProjectAssets) -> str:
    """The sensor's name, made from a pair, which no other project in a code location can have.

    Dagster keeps the cursor by this name, so it depends on the project's files alone. A folder's
    name would not do: two projects may share one, and each release may have another.
    """
    project = project_assets.project
    first = _first_pair(project) or next((p.name for p in dbt_plugins(project.plugins)), "")
    return f"outside_loads_{digest(first)}"


def _first_pair(project: MeltanoProject) -> str | None:
    """The key of the first pair that the project names, or else that its plugins could make.

    With one loader, any extractor counts. Another rule would rename sensors and lose their cursors.
    """
    extractors, loaders = (
        [plugin.name for plugin in project.plugins_of(kind)]
        for kind in (PluginType.EXTRACTORS, PluginType.LOADERS)
    )
    blocks = (block for job in project.jobs for block in valid_blocks(project, job))
    named = {(each.extractor.name, each.loader.name) for each in blocks if isinstance(each, Pair)}
    named.update((each.extractor or "", each.loader or "") for each in project.schedules.values())
    wishes = {p.name: p.annotations.loaders for p in project.plugins_of(PluginType.EXTRACTORS)}
    named.update((name, loader) for name, chosen in wishes.items() for loader in chosen or ())
    pairs = [(extractor, loader) for extractor in extractors for loader in loaders]
    found = [pair for pair in pairs if pair in named]
    if len(loaders) == 1 or not found:
        found = [pair for pair in pairs if pair in named or wishes[pair[0]] != ()]
    return pair_key(*found[0]) if found else None


def outside_loads_sensor(
    name: str,
    project_assets: ProjectAssets,
    graphs: Mapping[str, DbtGraph],
    specs: Mapping[dg.AssetKey, dg.AssetSpec],
) -> dg.SensorDefinition:
    @dg.sensor(
        name=name,
        default_status=dg.DefaultSensorStatus.RUNNING,  # It launches nothing.
        description=(
            f"Reports the loads and dbt builds of '{project_assets.project.root.name}' that were "
            "made outside Dagster, such as by Meltano."
        ),
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        with as_failure(), project_assets.workspace() as workspace:
            tick = _Tick(project_assets, graphs, specs, workspace, context.instance)
            events, cursor = tick.run(_Cursor.load(context.cursor))
        if not events:
            reason = "Nothing was loaded or built outside Dagster."
            return dg.SensorResult(skip_reason=reason, cursor=cursor.dump())
        return dg.SensorResult(asset_events=events, cursor=cursor.dump())

    return sensor


class _Cursor(Struct, frozen=True):
    """How far the sensor has come."""

    runs: str | None = None
    """Its place in the table `runs`, or None before any tick."""
    results: int = 0
    """Its position in the journal."""
    waiting: Sequence[int] = ()
    """The positions before that which it has yet to report, as while their command runs dbt."""
    failures: Sequence[int] = ()
    """The positions of failures that it has told of, and whose assets have yet to turn red."""

    @classmethod
    def load(cls, text: str | None) -> "_Cursor":
        if not (text and text.startswith("{")):  # The first format has only the place in `runs`.
            return cls(text or None)
        with suppress(ValueError, KeyError, TypeError):
            stored = json.loads(text)
            if stored["format"] == 2:
                return cls(stored["loads"], int(stored["builds"]))
            if stored["format"] == _CURSOR_FORMAT:
                return msgspec.convert(stored, cls)
        raise StorageError("The cursor is not one that this version wrote.", "Reset it.")

    def dump(self) -> str:
        return json.dumps({"format": _CURSOR_FORMAT, **asdict(self)})


class _Tick(Struct, frozen=True, dict=True):
    """One evaluation of the sensor. What exceeds its share of work is left to the next."""

    project_assets: ProjectAssets
    graphs: Mapping[str, DbtGraph]
    specs: Mapping[dg.AssetKey, dg.AssetSpec]
    workspace: Workspace
    instance: dg.DagsterInstance

    def run(self, before: _Cursor) -> tuple[list[AssetEvent], _Cursor]:
        # Read first, so that no build is seen without the loads that came before it.
        entries = self._entries(before)
        runs = {result.origin.run_id for _, result in entries if self._is_news(result)}
        ended = {run for run in runs if not is_under_way(self.workspace.storage, run)}
        if ended:
            entries = self._entries(before)  # One may have stored its last result meanwhile.
        plain = PlainRuns(self.workspace, self._pairs)
        loads = plain.since(before.runs, _ASSETS_PER_TICK) if before.runs else plain.latest()

        reached, due, waiting = before.results, dict[int, Result](), []
        for position, result in entries:
            is_ahead = loads.horizon and result.origin.ended_at > loads.horizon
            if is_ahead and position not in before.waiting:
                break
            reached = max(reached, position)
            if self._is_news(result) and result.origin.run_id in ended:
                due[position] = result
            elif self._is_news(result):
                waiting.append(position)

        results = [*filter(self._is_news, loads.results), *due.values()]
        results.sort(key=lambda result: result.origin.ended_at)
        events = list(self._report(results, is_first=before.runs is None))
        failed = dict(opened(self.workspace.storage.journal.at(before.failures))) | due
        failures = [each for each in failed if not self._turn_red(each, failed[each])]
        return events, _Cursor(loads.place, reached, waiting, failures)

    # Reading

    def _entries(self, cursor: _Cursor) -> list[_Entry]:
        """The results that have waited, and a share of the new. At first, each subject's latest."""
        journal = self.workspace.storage.journal
        new = journal.latest() if cursor.runs is None else journal.since(cursor.results)
        earlier = earlier_builds(self.workspace, cursor.results) if self.graphs else []
        taken, size = list(opened(journal.at(cursor.waiting))), 0
        for position, result in heapq.merge(earlier, opened(new), key=itemgetter(0)):
            # A load and the build that follows it go together, or automation would build again.
            if size >= _ASSETS_PER_TICK and result.origin.run_id != taken[-1][1].origin.run_id:
                break
            taken.append((position, result))
            size += _size_of(result) if self._is_news(result) else 1
        return taken

    def _is_news(self, result: Result) -> bool:
        """Whether it is of these assets, in their environment, and of a run outside Dagster."""
        origin = result.origin
        if origin.trigger == TRIGGER:
            return False
        if isinstance(result, BuildResult):
            is_here = origin.environment == self.workspace.environment_name
            return is_here and result.plugin in self.graphs
        events = self._pairs.get(pair_key(result.extractor, result.loader))
        return events is not None and events.environment == origin.environment

    # Reporting

    def _report(self, results: Sequence[Result], *, is_first: bool) -> Iterator[AssetEvent]:
        """The events for Dagster to store. Those that automation must not act on are stored here.

        Dagster stores events one by one, and automation may tick between any two. So whatever came
        before the build of an automated model goes into a run that has selected the model. As in
        a job, automation then leaves the model to that run.
        """
        from_the_end = accumulate(map(self._automated_in, reversed(results)), or_)
        paired = zip(reversed(list(from_the_end)), results, strict=True)
        for selection, group in groupby(paired, key=itemgetter(0)):
            add_to_run = None
            for event in (e for _, each in group for e in self._events_of(each, is_first=is_first)):
                if not isinstance(event, dg.AssetMaterialization):
                    yield event
                elif selection:
                    add_to_run = add_to_run or store_ended_run(self.instance, _JOB, selection)
                    add_to_run(event)
                else:
                    self._history.expect(event)
                    yield event

    def _automated_in(self, result: Result) -> set[dg.AssetKey]:
        """The automated models that a build has made, or has tried to."""
        if not isinstance(result, BuildResult):
            return set()
        graph = self.graphs[result.plugin]
        nodes = {node.unique_id for node in result.nodes if is_of_the_asset(graph, node)}
        specs = (graph.specs[node] for node in nodes & graph.specs.keys())
        return {spec.key for spec in specs if spec.automation_condition}

    def _events_of(self, result: Result, *, is_first: bool) -> Iterator[AssetEvent]:
        """A result's events, of which none hides what a later run has made."""
        ended_at = result.origin.ended_at.timestamp()
        made_before = cache(self._history.made_at)
        for event in self._all_events_of(result):
            key, made_at = event.asset_key, made_before(event.asset_key)
            if not isinstance(event, dg.AssetMaterialization):
                if made_at <= ended_at:
                    yield event
            elif made_at < ended_at:
                event = self._history.with_inputs(event, self.specs.get(key) or dg.AssetSpec(key))
                yield tagged(event, {ENDED_AT: str(ended_at)})
            # A first tick may follow a reset, and then has told of it before.
            elif made_at > ended_at and not is_first:
                yield dg.AssetObservation(key, f"{event.description} It has been made again since.")

    def _all_events_of(self, result: Result) -> Iterator[AssetEvent]:
        if isinstance(result, BuildResult):
            graph = self.graphs[result.plugin]
            for node in result.nodes:
                if is_of_the_asset(graph, node):
                    yield from node_events(graph, node, self._history, whence(result.origin))
            return
        events = self._pairs[pair_key(result.extractor, result.loader)]
        if isinstance(result, LoadResult) and events.is_elsewhere(result):
            result = replace(result, kind="one-off")  # As when a variable names a schema.
        yield from events.of(result)

    def _turn_red(self, position: int, result: Result) -> bool:
        """Store a failed run for a result that has failed. False if that has to wait a tick.

        An asset is red if its failure was stored after its materializations.
        """
        if not self._is_news(result):
            return True
        name, keys, causes = self._failure_of(result)
        assets = {key for key in keys if key in self.specs and not self.specs[key].partitions_def}
        ended_at = result.origin.ended_at.timestamp()
        assets = {key for key in assets if self._history.made_at(key) < ended_at}
        if not assets.isdisjoint(self._history.unstored):
            return False
        if assets:
            run_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{result.origin.run_id} {position}"))
            message = "\n".join([*causes, str(whence(result.origin))])
            store_failed_run(self.instance, run_id, _stand_in_job(name, assets), message)
        return True

    def _failure_of(self, result: Result) -> tuple[str, list[dg.AssetKey], list[str]]:
        """What has run, the assets that it failed to make if any, and why."""
        if isinstance(result, BuildResult):
            graph = self.graphs[result.plugin]
            failed = [n for n in result.nodes if n.has_failed and n.unique_id in graph.specs]
            keys = [graph.specs[node.unique_id].key for node in failed]
            return result.plugin, keys, [f"{node.unique_id}: {node.message}" for node in failed]
        events = self._pairs[pair_key(result.extractor, result.loader)]
        route = route_of(events.extractor, events.loader)
        if isinstance(result, LoadResult) and result.kind == "usual":
            return route, list(map(events.key, events.failed(result))), [*map(str, result.errors)]
        return route, [], []

    @cached_property
    def _history(self) -> AssetHistory:
        return AssetHistory(self.instance)

    @cached_property
    def _pairs(self) -> Mapping[str, PairEvents]:
        assets, storage = self.project_assets, self.workspace.storage
        return {
            key: PairEvents(assets, planned.extractor, planned.loader, self._history, storage)
            for key, planned in assets.pairs.items()
        }


def _stand_in_job(name: str, assets: Collection[dg.AssetKey]) -> dg.JobDefinition:
    """A job that plans these assets and is never run, for Dagster to show a failure under."""
    step = ordered_step(sanitized(name), lambda _: iter(()), assets, (), op_name="outside")
    return ordered_job(sanitized(f"{name}-outside-dagster"), [step])


def _size_of(result: Result) -> int:
    """About how many assets it tells of."""
    if isinstance(result, LoadResult):
        return sum(len(part.streams) for part in result.parts)
    return len(result.nodes) if isinstance(result, BuildResult) else 1
