"""Streams as they arrive from an extractor, each beside what the catalog said of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.routes import Routes, StreamRoute
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.catalog import CatalogEntry, properties_of
from meltano_dagster.singer.messages import Tally
from meltano_dagster.singer.stream_maps import Shape


class Arrivals(Stage):
    """The stage that tells the guards after it which streams a block begins or describes."""

    def __init__(self, routes: Routes, selection: Selection | None, tally: Tally) -> None:
        self.routes, self.tally = routes, tally
        self.latest: list[tuple[str, Mapping[str, Any]]] = []
        """The last block's streams, each with its SCHEMA message or, if it has none, with {}."""
        self.begun: list[str] = []
        """The streams whose first rows or files the last block has."""
        self._entries = selection.entries if selection else {}
        self._with_rows: set[str] = set()

    def passed(self, block: Block) -> Iterable[Block]:
        tally = self.tally
        self.begun = []
        if len(tally.rows) + len(tally.batched) > len(self._with_rows):
            self.begun = sorted({*tally.rows, *tally.batched} - self._with_rows)
            self._with_rows.update(self.begun)
        self.latest = [(message["stream"], message) for message in tally.new_schemas]
        self.latest += [(name, {}) for name in self.begun if name not in tally.schemas]
        return [block]

    def routes_of(self, name: str) -> list[StreamRoute]:
        """The catalog's streams that a name stands for. A tap may send one unasked."""
        return self.routes.sent_under(name) or self._all_routes.sent_under(name)

    def entry(self, stream: str) -> CatalogEntry:
        return self._entries.get(stream) or {"tap_stream_id": stream}

    def unlisted(self, route: StreamRoute, name: str, schema: Any) -> set[str]:
        """The columns that a stream is sent with, and that its catalog did not foretell."""
        listed = Shape(
            route.sent_as, route.id, dict(properties_of(self.entry(route.id).get("schema")))
        )
        forms, _ = self.routes.pipeline.extractor_maps.shapes(listed)
        known = {column for form in forms if form.name == name for column in form.properties}
        sent = (column for column, _ in properties_of(schema))
        return {column for column in sent if column not in known and not column.startswith("_sdc_")}

    @cached_property
    def _all_routes(self) -> Routes:
        routes = self.routes
        return Routes.planned(routes.pipeline, routes.catalog, routes.catalog, routes.sent_names)
