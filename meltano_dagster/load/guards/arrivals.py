"""A stream as it arrives from an extractor, beside what the catalog said of it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.load.guards.drift import Outline, types_in
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.singer.catalog import CatalogEntry, properties_of
from meltano_dagster.singer.messages import key_of
from meltano_dagster.singer.stream_maps import Shape


class Arrival(Struct, frozen=True, dict=True):
    """A SCHEMA message. That of a stream whose rows come without one is empty."""

    name: str
    message: Mapping[str, Any]
    route: StreamRoute | None = None
    entry: CatalogEntry | None = None
    """With the `route`, the catalog's stream that it stands for, if any."""

    @property
    def id(self) -> str:
        return self.route.id if self.route else self.name

    @property
    def schema(self) -> Any:
        return self.message.get("schema")

    @cached_property
    def columns(self) -> set[str]:
        return set(dict(properties_of(self.schema)))

    @property
    def key(self) -> tuple[str, ...]:
        return key_of(self.message.get("key_properties"))

    @property
    def keys(self) -> set[str]:
        """Its key and its replication key."""
        return {*self.key, *key_of(self.message.get("bookmark_properties"))}

    @cached_property
    def unlisted(self) -> set[str]:
        """The columns that its catalog did not foretell."""
        if not (self.route and self.entry) or self.schema == self.entry.get("schema"):
            return set()
        listed = Shape(self.route.sent_as, self.id, dict(properties_of(self.entry.get("schema"))))
        forms, _ = self.route.pipeline.extractor_maps.shapes(listed)
        others = self.columns.difference(*(f.properties for f in forms if f.name == self.name))
        return {column for column in others if not column.startswith("_sdc_")}

    def added_to(self, outline: Outline | None, accepted: Outline) -> Outline:
        """The outline that a catalog or earlier messages gave it, with what this one shows."""
        outline = outline or Outline()
        if self.route is None:
            return Outline({**outline.columns, **types_in(self.schema)}, key=self.key)
        unlisted = self.unlisted.union(outline.unlisted or (), accepted.unlisted or ())
        return replace(outline, unlisted=tuple(sorted(unlisted)))
