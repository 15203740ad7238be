"""The sensor of outside runs, which reports what Meltano or our command line loaded and built."""

import datetime as dt
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile

import dagster as dg

from meltano_dagster.dbt.builds import results_since
from meltano_dagster.dbt.commands import dbt_plugins
from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.load.request import StateKey
from meltano_dagster.masking.masker import Masker
from meltano_dagster.orchestration.execution.dbt_steps import node_events
from meltano_dagster.orchestration.execution.results import (
    ENVIRONMENT,
    ROWS_SENT,
    AssetEvent,
    DataVersions,
    PairEvents,
    materialization,
    with_version_of,
)
from meltano_dagster.orchestration.execution.step import TRIGGER, as_failure
from meltano_dagster.orchestration.names import digest
from meltano_dagster.orchestration.project import DbtGraph, ProjectAssets
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.pairs import PlannedPair, pair_key
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.events import DbtNodeEnded, LoadEnded, StreamResult
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.state import bookmark_of
from meltano_dagster.storage.runs import Run, RunCursor, RunState

_FIRST_RUNS = 20
# A tick has a minute, and Dagster takes about 10 ms to store an event.
_EVENTS_PER_TICK = 1000
_RUNS_PER_TICK = 200
_CURSOR_FORMAT = 2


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
    name: str, project_assets: ProjectAssets, graphs: Mapping[str, DbtGraph]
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
            tick = _Tick(project_assets, graphs, workspace, context.instance)
            events, cursor = tick.run(_Cursor.load(context.cursor))
        if not events:
            reason = "Nothing was loaded or built outside Dagster."
            return dg.SensorResult(skip_reason=reason, cursor=cursor.dump())
        return dg.SensorResult(asset_events=events, cursor=cursor.dump())

    return sensor


@dataclass(frozen=True)
class _Cursor:
    """How far the sensor has come in the loads, and in dbt's builds. None is before any tick."""

    loads: str | None = None
    builds: str | None = None

    @classmethod
    def load(cls, text: str | None) -> "_Cursor":
        if not (text and text.startswith("{")):
            return cls(text or None)
        with suppress(ValueError, KeyError):
            if (stored := json.loads(text))["format"] == _CURSOR_FORMAT:
                return cls(stored["loads"], stored["builds"])
        raise StorageError("The cursor is not one that this version wrote.", "Reset it.")

    def dump(self) -> str | None:
        if self.builds is None:
            return self.loads
        return json.dumps({"format": _CURSOR_FORMAT, "loads": self.loads, "builds": self.builds})


@dataclass(frozen=True)
class _Report:
    """One event, and when it happened."""

    at: dt.datetime
    event: AssetEvent
    build_cursor: str | None = None
    """For an event of dbt's, the cursor from which to go on after it."""


@dataclass(frozen=True)
class _Tick:
    """One evaluation of the sensor. What exceeds its share of work is left to the next."""

    project_assets: ProjectAssets
    graphs: Mapping[str, DbtGraph]
    workspace: Workspace
    instance: dg.DagsterInstance

    def run(self, before: _Cursor) -> tuple[list[AssetEvent], _Cursor]:
        # Read first, so that no build is seen without the loads that came before it.
        builds = _builds(self.graphs, self.workspace, before.builds)
        built = list(islice(builds, _EVENTS_PER_TICK))
        loads, position, horizon = (
            self._loads_since(before.loads) if before.loads else self._latest_loads()
        )
        built = list(takewhile(lambda each: not horizon or each.at <= horizon, built))
        reports = [*self._reports(loads), *built]
        # Dagster calls a model out of date if its parent's event was stored after its own.
        reports.sort(key=lambda report: report.at)
        after = _Cursor(position, built[-1].build_cursor if built else before.builds)
        return list(self._unreported(reports, before)), after

    def _latest_loads(self) -> tuple[list[tuple[Run, LoadEnded]], str, None]:
        """The loads and the cursor of a first tick, which looks back only a few runs."""
        stored = self.workspace.storage.runs
        cursor = stored.cursor_at_end()
        latest = stored.latest(limit=_FIRST_RUNS)
        # One that has ended meanwhile is in both, and is still reported once.
        later, cursor = stored.successes_since(cursor, limit=_FIRST_RUNS)
        runs = {run.id: run for run in [*latest, *later] if run.state is RunState.SUCCESS}
        loads = list(self._loads(runs[number] for number in sorted(runs)))
        if sum(len(load.streams) for _, load in loads) <= _EVENTS_PER_TICK:
            return loads, cursor, None
        last = {(load.label, name): load for _, load in loads for name in load.streams}
        trimmed = []
        for run, load in loads:
            own = {name: s for name, s in load.streams.items() if last[load.label, name] is load}
            trimmed += [(run, replace(load, streams=own))] if own or not load.streams else []
        return trimmed, cursor, None

    def _loads_since(
        self, cursor: str
    ) -> tuple[list[tuple[Run, LoadEnded]], str, dt.datetime | None]:
        """The loads since the cursor, the next cursor, and how far that is if more are waiting."""
        pairs = self.project_assets.prepared.pairs.values()
        widest = max((len(pair.streams) for pair in pairs), default=0)
        page = min(max(_EVENTS_PER_TICK // (widest + 1), 1), _FIRST_RUNS)
        loads: list[tuple[Run, LoadEnded]] = []
        horizon = dt.datetime.fromtimestamp(0, dt.timezone.utc)
        for _ in range(_RUNS_PER_TICK // page):
            last_id = RunCursor.load(cursor).last_id
            runs, cursor = self.workspace.storage.runs.successes_since(cursor, limit=page)
            loads += self._loads(runs)
            if RunCursor.load(cursor).last_id == last_id:
                return loads, cursor, None
            horizon = max([horizon, *map(_end_of, runs)])
            if sum(len(load.streams) for _, load in loads) >= _EVENTS_PER_TICK:
                break
        return loads, cursor, horizon

    def _loads(self, runs: Iterable[Run]) -> Iterator[tuple[Run, LoadEnded]]:
        """The runs that loaded a pair with assets, outside Dagster and in their environment."""
        for run in runs:
            # Meltano takes any trigger from MELTANO_JOB_TRIGGER, but writes no notes.
            if (run.trigger == TRIGGER and run.notes) or not (planned := self._pair_of(run)):
                continue
            events = self._pairs[planned.key]
            if not self._ran_in(events.environment, run):
                continue
            # Meltano counts no rows, and does not say which streams it ran.
            rows = run.details.get("rows") if run.details else dict.fromkeys(events.known)
            streams = {name: StreamResult(name, count) for name, count in (rows or {}).items()}
            seconds = (_end_of(run) - run.started_at).total_seconds()
            names = (planned.extractor.name, planned.loader.name)
            yield run, LoadEnded(planned.key, *names, run.state_id, True, seconds, streams)

    def _reports(self, loads: Sequence[tuple[Run, LoadEnded]]) -> Iterator[_Report]:
        masker = Masker(_secrets(self.workspace) if loads else ())
        versions = DataVersions(self.instance, self.workspace, None)
        changed: set[tuple[str, str | None]] = set()
        for run, load in loads:
            state, events = run.singer_state or {}, self._pairs[load.label]
            streams = {
                name: replace(result, bookmark=masker.mask_values(bookmark_of(state, name)))
                for name, result in load.streams.items()
            }
            at = _end_of(run)
            description = f"Loaded outside Dagster, by the run {run.run_id} at {at:%F %T} UTC."
            facts = {ENVIRONMENT: events.environment, **({} if run.details else {ROWS_SENT: None})}
            results = events.of_load(replace(load, streams=streams), facts, description)
            # Dagster has yet to store this tick's versions, so an older one must not come back.
            busy = [name for name, result in streams.items() if result.rows != 0]
            changed.update((load.label, name) for name in [*busy, *([None] if busy else [])])
            idle = {
                key: name
                for key, name in events.streams_by_key(streams).items()
                if (load.label, name) not in changed
            }
            yield from (_Report(at, each) for each in versions.kept(results, run.state_id, idle))

    def _unreported(self, reports: Sequence[_Report], cursor: _Cursor) -> Iterator[AssetEvent]:
        """The events, less those that a later one overtakes or a first tick would repeat."""
        keys = {report.event.asset_key for report in reports}
        latest = self.instance.get_latest_materialization_events(keys) if keys else {}
        for report in reports:
            event, entry = report.event, latest.get(report.event.asset_key)
            if not entry or entry.timestamp < report.at.timestamp():
                yield event
            elif not (cursor.builds if report.build_cursor else cursor.loads):
                continue
            elif not entry.run_id:  # The later event is this sensor's, of an earlier run.
                yield event
            elif not report.build_cursor:  # Dagster's own later load has told of these rows.
                yield with_version_of(entry, event)

    @cached_property
    def _pairs(self) -> Mapping[str, PairEvents]:
        return {
            key: PairEvents(self.project_assets, planned.extractor, planned.loader)
            for key, planned in self.project_assets.pairs.items()
        }

    def _pair_of(self, run: Run) -> PlannedPair | None:
        """A run's pair. Our own runs name it, and Meltano's are known by their state ID."""
        pairs = self.project_assets.pairs
        if details := run.details:
            return pairs.get(pair_key(details["extractor"], details["loader"]))
        schedule = self.workspace.project.schedules.get(run.state_id)
        if schedule and schedule.extractor and schedule.loader and schedule.transform != "only":
            return pairs.get(pair_key(schedule.extractor, schedule.loader))
        key = StateKey(run.state_id)
        return next((p for p in pairs.values() if key.names(p.extractor, p.loader)), None)

    def _ran_in(self, environment: str | None, run: Run) -> bool:
        """Whether a run was in an environment, which Meltano records only in a state ID."""
        if run.details:
            return bool(run.details.get("environment") == environment)
        if schedule := self.workspace.project.schedules.get(run.state_id):
            return schedule.env.get("MELTANO_ENVIRONMENT", environment) == environment
        return StateKey(run.state_id).environment in (None, environment)


def _builds(
    graphs: Mapping[str, DbtGraph], workspace: Workspace, cursor: str | None
) -> Iterator[_Report]:
    """The events of dbt's builds since the cursor, or of each node's latest, oldest first."""
    for result in results_since(workspace, int(cursor or 0)) if graphs else ():
        graph = graphs.get(result.plugin)
        if not (graph and _is_of_the_asset(graph, result.node)):
            continue
        at = dt.datetime.fromtimestamp(result.microseconds / 1e6, dt.timezone.utc)
        description = f"Built outside Dagster, by the run {result.run_id} at {at:%F %T} UTC."
        events = list(node_events(graph, result.node))
        for event in events:
            # A sensor that stops between the events of one result starts again at the first.
            after = str(result.microseconds - (event is not events[-1]))
            if isinstance(event, dg.AssetMaterialization):
                event = materialization(event.asset_key, event.metadata, description)
            yield _Report(at, event, after)


def _is_of_the_asset(graph: DbtGraph, node: DbtNodeEnded) -> bool:
    """Whether it built the asset's own table, where a variable could have sent it to another."""
    if node.unique_id not in graph.specs or not node.relation:
        return True
    own = graph.manifest["nodes"][node.unique_id].get("relation_name", node.relation)
    return bool(node.relation == own)


def _end_of(run: Run) -> dt.datetime:
    return run.ended_at or run.started_at


def _secrets(workspace: Workspace) -> Iterator[str]:
    yield from workspace.resolver.secrets()
    project = workspace.project
    envs = [each.env for each in project.schedules.values()]
    for env in filter(None, [*envs, *(job.env for job in project.jobs.values())]):
        with suppress(ConfigurationError):  # Such a schedule or job has not run.
            yield from workspace.with_env(env).resolver.secrets()
