"""Progress: how far each stream of a transfer has come, and how many rows to expect of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property

from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.stored.memory import Pace
from meltano_dagster.load.transfer.pace import last_pace
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Progress, StreamProgress
from meltano_dagster.singer.catalog import row_count
from meltano_dagster.singer.messages import Tally

PROGRESS_SECONDS = 0.2
WAITING_SECONDS = 2


class Reporting(Stage):
    """A stage that reports progress several times a second, and says when a run is stopping."""

    def __init__(
        self, context: RunContext, plan: LoadPlan, part: Part, sent: Tally, *, is_loading: bool
    ) -> None:
        self._context, self._plan, self._part, self._sent = context, plan, part, sent
        self._is_loading = is_loading
        self._started = self._reported = time.monotonic()
        self._is_stopping = False
        self.awaited: Callable[[], str | None] = lambda: None
        """Names the plugin that the transfer is waiting for, once its processes run."""

    def tick(self) -> None:
        if self._context.cancellation.reason and not self._is_stopping:
            self._is_stopping = True
            self._context.inform(self._stopping())
        now = time.monotonic()
        if now - self._reported >= PROGRESS_SECONDS:
            self._reported = now
            self._context.emit(self._progress(now))

    def _stopping(self) -> str:
        loader = self._plan.request.pair.loader
        if self._plan.pipeline.destination.overwrites or not self._is_loading:
            return "Stopping."
        seconds = loader.annotations.flush_seconds
        return f"Stopping. The {loader} has up to {seconds} s to load what it was sent."

    def _progress(self, now: float) -> Progress:
        newest = next(reversed(self._sent.rows), None)
        streams = {}
        for name, rows in self._sent.rows.items():
            flow = self._sent.flows[name]
            seconds = (now if name == newest else flow.moved_at) - flow.began_at
            rate = rows / max(seconds, PROGRESS_SECONDS)
            expected = self._expected_rows.get(name, 0)
            streams[name] = StreamProgress(rows, rate, expected if expected >= rows else None)
        moved_at = self._started if newest is None else self._sent.flows[newest].moved_at
        awaited = self.awaited() if now - moved_at >= WAITING_SECONDS else None
        return Progress(self._part.label, now - self._started, streams, awaited)

    @cached_property
    def _expected_rows(self) -> dict[str, int]:
        """The rows to expect, by each name under which the loader gets a stream."""
        plan, part = self._plan, self._part
        if plan.request.window is not None:
            return {}
        paces = last_pace(self._context.workspace, plan.state_id)
        entries = plan.selection.entries if plan.selection else {}
        in_source = {id_: row_count(entry) for id_, entry in entries.items()}
        routes = list(part.routes) or map(part.routes.uncatalogued, paces)
        expected: dict[str, int] = {}
        for route in routes:
            stream, pace = route.stream, paces.get(route.id, Pace())
            rows = in_source.get(route.id) or pace.whole_rows
            is_known_to_resume = stream.resumes or stream.is_log_based
            if part.resumes(stream) and (is_known_to_resume or pace.resumed_rows is not None):
                rows = pace.resumed_rows
            if rows:
                names = route.may_load_as
                expected |= dict.fromkeys(names, rows)
        return expected
