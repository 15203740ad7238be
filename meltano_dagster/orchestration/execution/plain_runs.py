"""The runs that put no result in the journal, as results: Meltano's, and earlier releases'."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.guards.masked_bookmarks import shown_bookmark
from meltano_dagster.load.request import StateKey
from meltano_dagster.masking.masker import Masker
from meltano_dagster.orchestration.execution.results import BY_MELTANO, PairEvents
from meltano_dagster.project.pairs import pair_key
from meltano_dagster.runtime.events import DbtNodeEnded, LoadEnded, StreamResult
from meltano_dagster.runtime.results import BuildResult, LoadResult, Origin
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.state import bookmark_of
from meltano_dagster.singer.stream_maps import StreamMaps
from meltano_dagster.storage.ledger import Topic
from meltano_dagster.storage.runs import Run, RunCursor, RunState

_PAGE = 20
_MOST_RUNS = 200


class _Builds(Struct):
    """An environment's latest result of each of dbt's nodes, as 0.2.0 stored them."""

    results: dict[str, dict[str, tuple[str, int, DbtNodeEnded]]] = {}
    """By plugin and node: the run's ID, the microseconds since 1970, and how the node ended."""


_BUILDS = Topic("dbt-builds", 1, _Builds)


def earlier_builds(workspace: Workspace, since: int) -> list[tuple[int, BuildResult]]:
    """The builds of 0.2.0 after a position of the journal, each with its own, oldest first."""
    environment = workspace.environment_name
    record = workspace.storage.ledger.read(_BUILDS, environment or "") or _Builds()
    builds = []
    for plugin, nodes in record.results.items():
        for run_id, position, node in nodes.values():
            if position > since:
                ended_at = dt.datetime.fromtimestamp(position / 1e6, dt.timezone.utc)
                origin = Origin(run_id, "cli", environment, ended_at)
                builds.append((position, BuildResult(origin, plugin, (node,))))
    return sorted(builds, key=lambda build: build[0])


class Loads(Struct, frozen=True):
    """Some loads, oldest first, and the place in `runs` that comes after them."""

    results: list[LoadResult]
    place: str
    horizon: dt.datetime | None = None
    """The time that they reach, if more are waiting."""


def end_of(run: Run) -> dt.datetime:
    return run.ended_at or run.started_at


class PlainRuns(Struct, frozen=True, dict=True):
    """The reader of the loads that have only a row of `runs`, for the pairs that have assets."""

    workspace: Workspace
    pairs: Mapping[str, PairEvents]

    def latest(self) -> Loads:
        """Each state ID's last success among the last few runs."""
        runs = self.workspace.storage.runs
        place = runs.cursor_at_end()
        latest = runs.latest(limit=_PAGE)
        # One that has ended meanwhile is in both, and is still reported once.
        later, place = runs.successes_since(place, limit=_PAGE)
        successes = sorted((r for r in latest + later if r.state is RunState.SUCCESS), key=end_of)
        last = {(run.state_id, run.shard and run.shard.index): run for run in successes}
        results = map(self._result_of, sorted(last.values(), key=end_of))
        return Loads(list(filter(None, results)), place)

    def since(self, place: str, most_streams: int) -> Loads:
        """The loads after a place in `runs`, until they have about so many streams."""
        widest = max((len(events.known) for events in self.pairs.values()), default=0)
        page = min(max(most_streams // (widest + 1), 1), _PAGE)
        results: list[LoadResult] = []
        horizon = dt.datetime.fromtimestamp(0, dt.timezone.utc)
        for _ in range(_MOST_RUNS // page):
            last_id = RunCursor.load(place).last_id
            runs, place = self.workspace.storage.runs.successes_since(place, limit=page)
            results += filter(None, map(self._result_of, runs))
            if RunCursor.load(place).last_id == last_id:
                return Loads(results, place)
            horizon = max([horizon, *map(end_of, runs)])
            if sum(len(result.subset or ()) for result in results) >= most_streams:
                break
        return Loads(results, place, horizon)

    def _result_of(self, run: Run) -> LoadResult | None:
        """A successful run's result, unless it has stored its own, or is of no such pair."""
        events = None if run.has_result else self._pair_of(run)
        if events is None:
            return None
        # Meltano counts no rows, and does not say which streams it ran.
        rows = (run.details.get("rows") or {}) if run.details else dict.fromkeys(events.known)
        state, mask = run.singer_state or {}, self._masker.mask_values
        maps = self._maps(events)
        streams = {}
        for name, count in rows.items():
            own = (entry for each in maps for entry in each.applied(name))
            bookmark = shown_bookmark(bookmark_of(state, name), None, own)
            streams[name] = StreamResult(name, count, mask(bookmark))
        names = (events.extractor.name, events.loader.name)
        seconds = (end_of(run) - run.started_at).total_seconds()
        part = LoadEnded(pair_key(*names), *names, run.state_id, True, seconds, streams)
        # Meltano takes any trigger from MELTANO_JOB_TRIGGER, but writes no notes.
        trigger = (run.trigger or "") if run.notes else BY_MELTANO
        origin = Origin(str(run.run_id), trigger, self._environment_of(run, events), end_of(run))
        return LoadResult(origin, *names, run.state_id, subset=tuple(streams), parts=(part,))

    def _maps(self, events: PairEvents) -> list[StreamMaps]:
        """All that a run of a pair may have gone through. Its row does not name its mappings."""
        resolver = self.workspace.resolver
        configs = [mapping.config for mapping in self.workspace.project.mappings]
        for plugin in (events.extractor, events.loader):
            with suppress(ConfigurationError):
                configs.append(resolver.plugin(plugin).config())
        return list(map(StreamMaps, configs))

    def _pair_of(self, run: Run) -> PairEvents | None:
        """A run's pair. Our own runs name it, and Meltano's are known by their state ID."""
        if details := run.details:
            return self.pairs.get(pair_key(details["extractor"], details["loader"]))
        schedule = self.workspace.project.schedules.get(run.state_id)
        if schedule and schedule.extractor and schedule.loader and schedule.transform != "only":
            return self.pairs.get(pair_key(schedule.extractor, schedule.loader))
        key = StateKey(run.state_id)
        return next((p for p in self.pairs.values() if key.names(p.extractor, p.loader)), None)

    def _environment_of(self, run: Run, events: PairEvents) -> str | None:
        """Meltano records it only in a state ID. Where that has none, it is the assets' own."""
        if run.details:
            environment: str | None = run.details.get("environment")
            return environment
        if schedule := self.workspace.project.schedules.get(run.state_id):
            return schedule.env.get("MELTANO_ENVIRONMENT", events.environment)
        return StateKey(run.state_id).environment or events.environment

    @cached_property
    def _masker(self) -> Masker:
        return Masker(_secrets(self.workspace))


def _secrets(workspace: Workspace) -> Iterator[str]:
    yield from workspace.resolver.secrets()
    project = workspace.project
    envs = [each.env for each in project.schedules.values()]
    for env in filter(None, [*envs, *(job.env for job in project.jobs.values())]):
        with suppress(ConfigurationError):  # Such a schedule or job has not run.
            yield from workspace.with_env(env).resolver.secrets()
