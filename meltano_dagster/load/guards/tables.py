"""The tables of a load's streams: where each was last loaded, and how it is found now.

A *stream* is the extractor's, and a *name* is one under which the loader gets it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from meltano_dagster.databases.inspector import Inspector, TableStatus
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.storage.ledger import Record, Topic

PLACES = Topic("destinations", 1, Record)
"""By stream ID, a `Place`."""


@dataclass(frozen=True)
class Place:
    """Where a stream was last loaded."""

    address: str | None
    tables: list[str]
    """As the loader's settings name them, so that a move shows without a look."""
    sent_as: str
    """The name that the extractor's messages give it, which is usually its ID."""
    filled: list[str] | None = None
    """The outputs whose tables had rows, or None if they have never been seen."""
    rows: Mapping[str, int] = field(default_factory=dict)
    """By output, where they were counted. After a move, these tell a table from an old copy."""
    was_emptied: bool = False
    """Whether a load that leaves the bookmarks alone has found its rows gone, and added some."""


@dataclass
class Tables:
    """The tables of one part's streams, for the looks before and after its load."""

    context: RunContext
    plan: LoadPlan
    part: Part
    inspector: Inspector
    found: dict[str, list[TableStatus]] = field(default_factory=dict)
    """By name, its tables as they were last found."""

    @cached_property
    def places(self) -> dict[str, Place]:
        """Where each stream was last loaded. A one-off load starts from its state ID's record."""
        key = self.plan.request.state_key
        usual = self.places_under(key.id) if key and self.plan.one_off else {}
        return usual | self.places_under(self.plan.ledger_key)

    def places_under(self, key: str | None) -> dict[str, Place]:
        entries = self.context.workspace.storage.ledger.entries(PLACES, key)
        return {stream: Place(**entry) for stream, entry in entries.items()}

    def remember(self, key: str | None, places: Mapping[str, Place | None]) -> None:
        entries = {stream: vars(place) for stream, place in places.items() if place}
        self.context.workspace.storage.ledger.update_entries(PLACES, key, entries)

    @cached_property
    def address(self) -> str | None:
        """The warehouse's address. A folder of files has none, as it may be new each day."""
        destination = self.plan.pipeline.destination
        return None if destination.writes_files else destination.address

    def configured(self, stream: str) -> list[str]:
        """A stream's tables as the loader's settings name them."""
        return [str(table) for table in self.plan.pipeline.tables(stream)]

    def last_names(self, stream: str) -> list[str]:
        place = self.places.get(stream)
        return self.plan.pipeline.loaded_as(place.sent_as if place else stream)

    def possible_names(self, stream: str) -> list[str]:
        """The names that the loader may get a stream under: older taps do not send its ID."""
        catalog = self.part.by_id
        other = catalog[stream].name if stream in catalog else stream
        by_name = [] if other in catalog else self.plan.pipeline.loaded_as(other)
        return list(dict.fromkeys([*self.last_names(stream), *by_name]))

    def has_moved(self, stream: str, place: Place) -> bool:
        """Whether a stream now goes elsewhere. A mapping's new copy of it is no move."""
        address, tables = self.address, self.configured(stream)
        is_renamed = bool(tables and place.tables) and not set(tables) & set(place.tables)
        return None not in (address, place.address) and (address != place.address or is_renamed)

    def look(self, names: Iterable[str], *, counts: bool = False) -> list[TableStatus]:
        """The tables of these names. Rows are counted if asked, or if assets will show them."""
        counts, tables = counts or self.context.reports_assets, []
        for name in names:
            if name not in self.found:
                self.found[name] = self.inspector.look(name, counts=counts)
            tables += self.found[name]
        return tables
