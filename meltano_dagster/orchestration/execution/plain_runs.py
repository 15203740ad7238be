"""The loads that have only a row of `runs`, as results: Meltano's, and those of 0.1.0 and 0.2.0."""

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
from meltano_dagster.runtime.events import LoadEnded, StreamResult
from meltano_dagster.runtime.results import LoadResult, Origin
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.state import bookmark_of
from meltano_dagster.singer.stream_maps import StreamMaps
from meltano_dagster.storage.runs import Run


def end_of(run: Run) -> dt.datetime:
    return run.ended_at or run.started_at


class PlainRuns(Struct, frozen=True, dict=True):
    """The reader of such rows, for the pairs that have assets."""

    workspace: Workspace
    pairs: Mapping[str, PairEvents]

    def result_of(self, run: Run) -> LoadResult | None:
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
