"""The end of a preview: a stage that keeps each stream's first rows, and stops the extractor."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError
from meltano_dagster.load.plan.routes import Routes, StreamRoute
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.exact_json import parse_json
from meltano_dagster.singer.messages import Tally

# A stream that ends this soon after its last wanted row is quicker than a new start of the tap.
_SECONDS_BEFORE_SKIPPING = 0.5
_SECONDS_BEFORE_GIVING_UP = 3.0


class EnoughRowsError(MeltanoDagsterError):
    """The extractor is stopped, since what it is sending is no longer wanted."""


class Rows(Struct):
    """What was kept of one stream."""

    schema: Any = None
    records: list[dict[str, Any]] = field(default_factory=list)


class FirstRows(Stage):
    """It stops once each of its routes has `limit` rows, or a stream that has them goes on.

    `extracted` counts the extractor's output. Unless it `can_skip` a stream when it is started
    again, the routes are waited for. With none, so is whatever it sends soon.
    """

    def __init__(self, routes: Routes, extracted: Tally, limit: int, *, can_skip: bool) -> None:
        self._routes, self._extracted, self._limit = routes, extracted, limit
        self._can_skip = can_skip
        self.rows: dict[str, Rows] = defaultdict(Rows)
        """By the names under which a loader would get them."""
        self._full: set[str] = set()
        self._surplus_since: float | None = None
        """Since when all that has come was of streams that are full."""

    def passed(self, block: Block) -> Iterable[Block]:
        for line, message in zip(block.lines, block.messages, strict=True):
            if message.kind == "BATCH":
                raise ConfigurationError(
                    f"The stream '{message.stream}' is sent as batch files, which cannot be shown.",
                    "Preview an extractor that inherits from this one, and has no `batch_config`.",
                    code="preview-of-batches",
                )
            if message.kind in ("SCHEMA", "RECORD") and message.stream not in self._full:
                self._keep(message.stream, parse_json(line.decode(errors="replace")))
            if message.stream in self._full and self._surplus_since is None:
                self._surplus_since = time.monotonic()
        return [block]

    def tick(self) -> None:
        if self._surplus_since is None:
            return
        seconds = time.monotonic() - self._surplus_since
        wanted, short = len(self._routes.by_id), len(self.short_routes())
        if wanted and not short:
            raise EnoughRowsError("Each stream has its rows.")
        if self._can_skip and short < wanted and seconds > _SECONDS_BEFORE_SKIPPING:
            raise EnoughRowsError("A stream goes on, and can be left out.")
        if not wanted and seconds > _SECONDS_BEFORE_GIVING_UP:
            raise EnoughRowsError("A stream goes on, and no other is known to follow.")

    def short_routes(self) -> list[StreamRoute]:
        """Those of its routes that have yet to give all their rows."""
        bound = self._routes.bound(self._extracted.streams).only(self._routes.by_id)
        return [route for route in bound if not self._full.issuperset(route.loaded_as)]

    def _keep(self, stream: str, message: dict[str, Any]) -> None:
        rows = self.rows[stream]
        self._surplus_since = None
        if isinstance(message.get("record"), dict):
            rows.records.append(message["record"])
        else:
            rows.schema = message.get("schema")
        if len(rows.records) == self._limit:
            self._full.add(stream)
