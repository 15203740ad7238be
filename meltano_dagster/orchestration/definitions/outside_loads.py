"""The sensor of outside runs, which reports what Meltano or our command line loaded and built."""

import datetime as dt
import heapq
import json
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter

import dagster as dg
import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from meltano_dagster.dbt.builds import earlier_builds
from meltano_dagster.dbt.commands import dbt_plugins
from meltano_dagster.errors import StorageError
from meltano_dagster.load.request import route_of
from meltano_dagster.orchestration.definitions.ordered_job import ordered_job, ordered_step
from meltano_dagster.orchestration.execution.dbt_steps import is_of_the_asset, node_events
from meltano_dagster.orchestration.execution.history import AssetHistory
from meltano_dagster.orchestration.execution.plain_runs import PlainRuns, end_of
from meltano_dagster.orchestration.execution.results import AssetEvent, PairEvents, whence
from meltano_dagster.orchestration.execution.step import TRIGGER, as_failure
from meltano_dagster.orchestration.execution.versions import DataVersions
from meltano_dagster.orchestration.internals import store_failed_run
from meltano_dagster.orchestration.names import digest, sanitized
from meltano_dagster.orchestration.project import DbtGraph, ProjectAssets
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.pairs import pair_key
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.results import (
    AcceptResult,
    BuildResult,
    LoadResult,
    Result,
    VerifyResult,
    opened,
)
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.runs import RunCursor, RunState

_FIRST_RUNS = 20
# A tick has a minute, and Dagster takes about 10 ms to store one of an asset's few events.
_ASSETS_PER_TICK = 1000
_RUNS_PER_TICK = 200
_CURSOR_FORMAT = 3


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
                return cls(stored["runs"], int(stored["results"]), stored["failures"])
        raise StorageError("The cursor is not one that this version wrote.", "Reset it.")

    def dump(self) -> str:
        return json.dumps({"format": _CURSOR_FORMAT, **asdict(self)})


class _Failure(Struct, frozen=True):
    """A failed result, as the run that Dagster is to store of it."""

    name: str
    assets: Sequence[dg.AssetKey]
    message: str


class _Tick(Struct, frozen=True, dict=True):
    """One evaluation of the sensor. What exceeds its share of work is left to the next."""

    project_assets: ProjectAssets
    graphs: Mapping[str, DbtGraph]
    specs: Mapping[dg.AssetKey, dg.AssetSpec]
    workspace: Workspace
    instance: dg.DagsterInstance

    def run(self, before: _Cursor) -> tuple[list[AssetEvent], _Cursor]:
        is_first = before.runs is None
        # Read first, so that no build is seen without the loads that came before it.
        stored = self._stored_results(before.results, is_first=is_first)
        plain, place, horizon = (
            self._plain_runs_since(before.runs) if before.runs else self._latest_plain_runs()
        )
        while horizon and stored and stored[-1][1].origin.ended_at > horizon:
            stored.pop()

        results = [result for _, result in stored]
        in_order = heapq.merge(plain, results, key=lambda result: result.origin.ended_at)
        events = [
            event
            for result in filter(self._is_news, in_order)
            for event in self._events_of(result, is_first=is_first)
        ]
        waiting = opened(self.workspace.storage.journal.at(before.failures))
        failures = [
            position
            for position, result in [*waiting, *stored]
            if self._is_news(result) and not self._turn_red(position, result)
        ]
        return events, _Cursor(place, stored[-1][0] if stored else before.results, failures)

    # Reading

    def _stored_results(self, since: int, *, is_first: bool) -> list[tuple[int, Result]]:
        """A tick's share of the results. A first tick starts with the latest of each subject."""
        journal = self.workspace.storage.journal
        entries = journal.latest() if is_first else journal.since(since)
        earlier = earlier_builds(self.workspace, since) if self.graphs else []
        taken: list[tuple[int, Result]] = []
        size = 0
        for position, result in heapq.merge(earlier, opened(entries), key=itemgetter(0)):
            # A load and the build that follows it go together, or automation would build again.
            if size >= _ASSETS_PER_TICK and result.origin.run_id != taken[-1][1].origin.run_id:
                break
            taken.append((position, result))
            size += _size_of(result) if self._is_news(result) else 1
        return taken

    def _latest_plain_runs(self) -> tuple[list[Result], str, None]:
        """For a first tick, each state ID's last success among the last few runs, and the place."""
        stored = self.workspace.storage.runs
        place = stored.cursor_at_end()
        latest = stored.latest(limit=_FIRST_RUNS)
        # One that has ended meanwhile is in both, and is still reported once.
        later, place = stored.successes_since(place, limit=_FIRST_RUNS)
        successes = [run for run in [*latest, *later] if run.state is RunState.SUCCESS]
        successes.sort(key=end_of)
        last = {(run.state_id, run.shard and run.shard.index): run for run in successes}
        results = map(self._plain.result_of, sorted(last.values(), key=end_of))
        return list(filter(None, results)), place, None

    def _plain_runs_since(self, place: str) -> tuple[list[Result], str, dt.datetime | None]:
        """The loads since a place in `runs`, the next place, and its time if more are waiting."""
        widest = max((len(events.known) for events in self._pairs.values()), default=0)
        page = min(max(_ASSETS_PER_TICK // (widest + 1), 1), _FIRST_RUNS)
        results: list[Result] = []
        horizon = dt.datetime.fromtimestamp(0, dt.timezone.utc)
        for _ in range(_RUNS_PER_TICK // page):
            last_id = RunCursor.load(place).last_id
            runs, place = self.workspace.storage.runs.successes_since(place, limit=page)
            results += filter(None, map(self._plain.result_of, runs))
            if RunCursor.load(place).last_id == last_id:
                return results, place, None
            horizon = max([horizon, *map(end_of, runs)])
            if sum(map(_size_of, results)) >= _ASSETS_PER_TICK:
                break
        return results, place, horizon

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

    def _events_of(self, result: Result, *, is_first: bool) -> Iterator[AssetEvent]:
        """A result's events, of which none hides what a later run has made."""
        ended_at = result.origin.ended_at.timestamp()
        later: dict[dg.AssetKey, bool] = {}
        for event in self._all_events_of(result):
            key = event.asset_key
            if key not in later:
                later[key] = bool(self._made_since([key], ended_at))
            if not isinstance(event, dg.AssetMaterialization):
                if not later[key]:
                    yield event
            elif not later[key]:
                event = self._history.with_inputs(event, self.specs.get(key) or dg.AssetSpec(key))
                yield self._history.expect(event, ended_at)
            elif not is_first:  # A first tick may follow a reset, and then has told of it before.
                yield dg.AssetObservation(key, f"{event.description} It has been made again since.")

    def _all_events_of(self, result: Result) -> Iterator[AssetEvent]:
        if isinstance(result, BuildResult):
            graph = self.graphs[result.plugin]
            for node in result.nodes:
                if is_of_the_asset(graph, node):
                    yield from node_events(graph, node, self._history, whence(result.origin))
            return
        events = self._pairs[pair_key(result.extractor, result.loader)]
        if isinstance(result, LoadResult):
            if events.is_elsewhere(result, self._history):  # As when a variable names a schema.
                result = msgspec.structs.replace(result, kind="one-off")
            yield from events.of_load(result, self._versions)
            yield from events.standing_failures(result, self.workspace.storage)
        elif isinstance(result, VerifyResult):
            yield from events.of_verification(result)
        elif isinstance(result, AcceptResult):
            yield from events.column_checks(events.known, {})

    def _turn_red(self, position: int, result: Result) -> bool:
        """Store a failed run for a result that has failed. False if that has to wait a tick.

        An asset is red if its failure was stored after its materializations.
        """
        failure = self._failure_of(result)
        if failure is None:
            return True
        assets = {key for key in failure.assets if key in self.specs}
        assets -= {key for key in assets if self.specs[key].partitions_def}
        assets -= self._made_since(assets, result.origin.ended_at.timestamp())
        if not assets.isdisjoint(self._history.unstored):
            return False
        if assets:
            run_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{result.origin.run_id} {position}"))
            message = f"{failure.message}\n{whence(result.origin)}"
            store_failed_run(self.instance, run_id, _stand_in_job(failure.name, assets), message)
        return True

    def _failure_of(self, result: Result) -> _Failure | None:
        if isinstance(result, BuildResult):
            graph = self.graphs[result.plugin]
            failed = [n for n in result.nodes if n.has_failed and n.unique_id in graph.specs]
            keys = [graph.specs[node.unique_id].key for node in failed]
            causes = "\n".join(f"{node.unique_id}: {node.message}" for node in failed)
            return _Failure(result.plugin, keys, causes)
        if isinstance(result, LoadResult) and result.kind == "usual":
            events = self._pairs[pair_key(result.extractor, result.loader)]
            keys = [events.key(name) for name in events.failed(result)]
            route = route_of(events.extractor, events.loader)
            return _Failure(route, keys, "\n".join(map(str, result.errors)))
        return None

    def _made_since(self, keys: Iterable[dg.AssetKey], moment: float) -> set[dg.AssetKey]:
        latest = self._history.latest(list(keys))
        return {key for key, made in latest.items() if made.ended_at >= moment}

    @cached_property
    def _history(self) -> AssetHistory:
        return AssetHistory(self.instance)

    @cached_property
    def _versions(self) -> DataVersions:
        return DataVersions(self._history, self.workspace.storage.runs)

    @cached_property
    def _plain(self) -> PlainRuns:
        return PlainRuns(self.workspace, self._pairs)

    @cached_property
    def _pairs(self) -> Mapping[str, PairEvents]:
        return {
            key: PairEvents(self.project_assets, planned.extractor, planned.loader)
            for key, planned in self.project_assets.pairs.items()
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
