"""A pair with its settings resolved, and what it does to each stream on the way."""

from __future__ import annotations

from functools import cached_property

from msgspec import field
from msgspec.structs import replace

from meltano_dagster.confidential import Confidential
from meltano_dagster.databases.mapper import RealMapper
from meltano_dagster.destinations.destination import Destination, Table, tables_for
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.resolver import ResolvedPlugin, Resolver
from meltano_dagster.singer.catalog import Column, Stream
from meltano_dagster.singer.stream_maps import StreamMaps


class Pipeline(Confidential, frozen=True, eq=False, dict=True):
    """The resolved plugins of a pair, and the names that each stream has between them."""

    pair: Pair
    extractor: ResolvedPlugin
    mappers: tuple[ResolvedPlugin, ...]
    loader: ResolvedPlugin
    project: MeltanoProject
    context: RunContext | None = None
    """The run in which a plugin can be asked what its maps make of a stream."""
    _loaded_as: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def resolve(cls, resolver: Resolver, pair: Pair) -> Pipeline:
        extractor = resolver.plugin(pair.extractor)
        mappers = tuple(resolver.mapping(mapping, extractor) for mapping in pair.mappings)
        return cls(
            pair,
            extractor,
            mappers,
            resolver.plugin(pair.loader, _pipeline_variables(extractor, *mappers)),
            resolver.project,
        )

    @property
    def members(self) -> tuple[ResolvedPlugin, ...]:
        return (self.extractor, *self.mappers, self.loader)

    def variables(self) -> dict[str, str]:
        """The variables for a transformer that follows."""
        return _pipeline_variables(*self.members)

    @cached_property
    def stream_maps(self) -> list[StreamMaps]:
        return list(map(self._maps_of, self.mappers))

    @property
    def all_maps(self) -> list[StreamMaps]:
        """The maps of the extractor, of each mapper and of the loader, in that order."""
        return [self.extractor_maps, *self.stream_maps, self.loader_maps]

    @property
    def knows_names(self) -> bool:
        """Whether we know the names under which the loader stores what the extractor reads."""
        own = [maps for maps in (self.extractor_maps, self.loader_maps) if maps.is_given]
        return all(maps.knows_names for maps in (*own, *self.stream_maps))

    def extracted_as(self, stream: str) -> list[str]:
        """The names under which the extractor sends a stream, by its own `stream_maps`."""
        return self.extractor_maps.outputs(stream)

    def mapped_as(self, names: list[str]) -> list[str]:
        for maps in self.stream_maps:
            names = [output for name in names for output in maps.outputs(name)]
        return names

    def loaded_as(self, stream: str) -> list[str]:
        """The names under which the loader gets a stream: none, if it is dropped on the way."""
        if stream not in self._loaded_as:  # Each check of a load asks, for each stream.
            self._loaded_as[stream] = self.mapped_as(self.extracted_as(stream))
        return self._loaded_as[stream]

    def loaded_columns(self, stream: Stream) -> tuple[Column, ...]:
        columns, names = stream.columns, [stream.id]
        for maps in self.all_maps:
            columns = maps.columns(names[0], columns) if names else ()
            names = maps.outputs(names[0]) if names else []
        return columns

    def tables_named(self, name: str) -> tuple[Table, ...]:
        """Where the loader may keep what it gets under a name, likeliest first."""
        stored_as = self.loader_maps.outputs(name)
        return tuple(table for each in stored_as for table in tables_for(each, self.destination))

    def table_name(self, sent_as: str) -> str | None:
        """The likeliest table of a stream, with its schema."""
        tables = (table for name in self.loaded_as(sent_as) for table in self.tables_named(name))
        table = next(tables, None)
        return ".".join(filter(None, [table.schema, table.name])) if table else None

    @cached_property
    def extractor_maps(self) -> StreamMaps:
        return self._maps_of(self.extractor)

    @cached_property
    def loader_maps(self) -> StreamMaps:
        return self._maps_of(self.loader)

    @cached_property
    def destination(self) -> Destination:
        return Destination.of(self.loader)

    def _maps_of(self, plugin: ResolvedPlugin) -> StreamMaps:
        if self.context is None:
            return StreamMaps(plugin.config())
        return StreamMaps(plugin.config(), RealMapper(self.context, plugin).ask)


def resolve_pipeline(context: RunContext, pair: Pair) -> Pipeline:
    pipeline = replace(Pipeline.resolve(context.workspace.resolver, pair), context=context)
    for member in pipeline.members:
        context.register(member).config()
    return pipeline


def _pipeline_variables(*earlier: ResolvedPlugin) -> dict[str, str]:
    return {name: value for each in earlier for name, value in each.pipeline_variables().items()}
