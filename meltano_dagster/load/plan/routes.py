"""Routes: the names that each stream has on its way from the catalog to its tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.confidential import Confidential
from meltano_dagster.destinations.destination import Table
from meltano_dagster.load.plan.applied_maps import applied_maps, keys_after
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.stored.memory import Place
from meltano_dagster.project.annotations import lists_table
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.likeness import SentNames, match_sent_names
from meltano_dagster.singer.stream_maps import StreamMap


class StreamRoute(Confidential, frozen=True, eq=False, dict=True):
    """One stream's way through a pipeline."""

    stream: Stream
    sent_as: str
    """The extractor's own name for it. That is usually its ID, but older taps use another."""
    pipeline: Pipeline

    @property
    def id(self) -> str:
        return self.stream.id

    @cached_property
    def extracted_as(self) -> list[str]:
        """Its names in the extractor's messages, after the extractor's own maps."""
        return self.pipeline.extracted_as(self.sent_as)

    @property
    def loaded_as(self) -> list[str]:
        """The names under which the loader gets it: none, if it is dropped on the way."""
        return self.pipeline.loaded_as(self.sent_as)

    @property
    def may_load_as(self) -> list[str]:
        """Those, and the ones that it has if the tap sends it by its name, as older taps do."""
        return [*self.loaded_as, *self.pipeline.loaded_as(self.stream.name)]

    @cached_property
    def tables(self) -> list[Table]:
        """Where the loader may keep it, likeliest first."""
        return [table for name in self.loaded_as for table in self.pipeline.tables_named(name)]

    @property
    def table_name(self) -> str | None:
        return self.pipeline.table_name(self.sent_as)

    @property
    def maps(self) -> list[StreamMap]:
        """Each map that it or a copy of it meets, in order, with any that drops it."""
        return list(applied_maps(self.pipeline.all_maps, self.sent_as))

    @property
    def has_key(self) -> bool:
        """Whether it is stored with a key, as is each copy that a map makes of it."""
        keys = keys_after(self.pipeline.all_maps, self.sent_as, self.stream.key_properties)
        return all(keys.values())

    @property
    def is_overwritten(self) -> bool:
        """Whether the loader replaces a table of it that is meant to keep all of its rows."""
        replaced = filter(self.pipeline.destination.family.overwrites, self.loaded_as)
        return not all(map(self.is_emptied_on_purpose, replaced))

    def is_emptied_on_purpose(self, name: str) -> bool:
        """Whether `emptied_tables` lists the table of a name that it is `loaded_as`."""
        globs = self.pipeline.pair.loader.annotations.emptied_tables
        return any(lists_table(globs, table) for table in (*self.place(name).tables, name))

    def place(self, name: str) -> Place:
        """Where the loader's settings put one of the names that it is `loaded_as`."""
        destination = self.pipeline.destination
        address = None if destination.writes_files else destination.address
        return Place(address, tuple(map(str, self.pipeline.tables_named(name))))


class Routes(Struct, frozen=True, dict=True):
    """The routes of the streams that an extractor is asked for. Only its messages can bind them."""

    pipeline: Pipeline
    catalog: Sequence[Stream]
    """All of the extractor's streams, asked for or not."""
    by_id: Mapping[str, StreamRoute]

    @classmethod
    def planned(
        cls,
        pipeline: Pipeline,
        catalog: Sequence[Stream],
        streams: Sequence[Stream],
        sent_names: Mapping[str, str],
    ) -> Routes:
        """The routes of these streams, by their IDs or the `sent_names` that loads have shown."""
        by_id = {s.id: StreamRoute(s, sent_names.get(s.id, s.id), pipeline) for s in streams}
        return cls(pipeline, catalog, by_id)

    def __iter__(self) -> Iterator[StreamRoute]:
        return iter(self.by_id.values())

    def only(self, ids: Collection[str]) -> Routes:
        return replace(self, by_id={id_: r for id_, r in self.by_id.items() if id_ in ids})

    def uncatalogued(self, name: str) -> StreamRoute:
        return StreamRoute(Stream(name, name), name, self.pipeline)

    @property
    def sent_names(self) -> dict[str, str]:
        """By ID, the other name of each stream that is not sent under its ID."""
        return {route.id: route.sent_as for route in self if route.sent_as != route.id}

    def sent_under(self, name: str) -> list[StreamRoute]:
        """The routes that a name in the extractor's messages stands for, if any is known to."""
        if name in self._by_name:
            return self._by_name[name]
        id_ = None if name in self._catalogued_names else self._by_ending.id_of(name)
        return [replace(self.by_id[id_], sent_as=name)] if id_ else []

    def loaded_under(self, name: str) -> list[StreamRoute]:
        """The routes that reach the loader under a name: several, if a map joins them."""
        return self._by_loaded_name.get(name, [])

    def bound(self, seen: Collection[str]) -> Routes:
        """The routes as the extractor's messages, which had these names, have shown them to be."""
        by_id, silent = dict(self.by_id), []
        for route in self:
            sent = (each for each in self._ways(route) if any(n in seen for n in each.extracted_as))
            if found := next(sent, None):
                by_id[route.id] = found
            elif route.extracted_as:
                silent.append(route.stream)
        taken = {name for route in by_id.values() for name in route.extracted_as}
        others = [name for name in seen if name not in taken]
        if silent and others:
            unknown = [name for name in others if name not in self._catalogued_names]
            for id_, name in match_sent_names(silent, unknown).items():
                by_id[id_] = replace(by_id[id_], sent_as=name)
                others.remove(name)
        return replace(self, by_id=by_id | {name: self.uncatalogued(name) for name in others})

    def _ways(self, route: StreamRoute) -> Iterator[StreamRoute]:
        """The route under each name that is known to be its stream's, likeliest first."""
        yield route
        if route.sent_as != route.id:
            yield replace(route, sent_as=route.id)
        if route.stream.name not in self._catalogued_ids:
            yield replace(route, sent_as=route.stream.name)

    @cached_property
    def _by_name(self) -> dict[str, list[StreamRoute]]:
        routes: dict[str, dict[str, StreamRoute]] = defaultdict(dict)
        for way in (way for route in self for way in self._ways(route)):
            for name in way.extracted_as:
                routes[name].setdefault(way.id, way)
        return {name: list(each.values()) for name, each in routes.items()}

    @cached_property
    def _by_loaded_name(self) -> dict[str, list[StreamRoute]]:
        routes = defaultdict(list)
        for route in self:
            for name in route.loaded_as:
                routes[name].append(route)
        return routes

    @cached_property
    def _by_ending(self) -> SentNames:
        return SentNames(route.stream for route in self)

    @cached_property
    def _catalogued_ids(self) -> set[str]:
        return {stream.id for stream in self.catalog}

    @cached_property
    def _catalogued_names(self) -> set[str]:
        own = {name for stream in self.catalog for name in (stream.id, stream.name)}
        return {sent for name in own for sent in self.pipeline.extracted_as(name)}
