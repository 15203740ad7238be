"""A pair with its settings resolved, and what it does to each stream on the way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from meltano_dagster.destinations.destination import Destination, Table, tables_for
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.settings.resolver import ResolvedPlugin, Resolver
from meltano_dagster.singer.catalog import Catalog, Column, Stream, columns_of, streams_of
from meltano_dagster.singer.mapping_check import Fault, after, faults, misnamed
from meltano_dagster.singer.stream_maps import StreamMaps


@dataclass(frozen=True)
class Pipeline:
    pair: Pair
    extractor: ResolvedPlugin
    mappers: tuple[ResolvedPlugin, ...]
    loader: ResolvedPlugin

    @classmethod
    def resolve(cls, resolver: Resolver, pair: Pair) -> Pipeline:
        extractor = resolver.plugin(pair.extractor)
        mappers = tuple(resolver.mapping(mapping, extractor) for mapping in pair.mappings)
        return cls(
            pair,
            extractor,
            mappers,
            resolver.plugin(pair.loader, _pipeline_variables(extractor, *mappers)),
        )

    @property
    def members(self) -> tuple[ResolvedPlugin, ...]:
        return (self.extractor, *self.mappers, self.loader)

    def variables(self) -> dict[str, str]:
        """What a transformer that follows is told."""
        return _pipeline_variables(*self.members)

    @cached_property
    def stream_maps(self) -> list[StreamMaps]:
        return [StreamMaps(mapper.config()) for mapper in self.mappers]

    @property
    def maps_inline(self) -> bool:
        """Whether the extractor has `stream_maps` of its own."""
        return self._extractor_maps.is_given

    def extracted_as(self, stream: str) -> list[str]:
        """The names under which the extractor sends a stream, by its own `stream_maps`."""
        return self._extractor_maps.outputs(stream)

    def mapped_as(self, names: list[str]) -> list[str]:
        for maps in self.stream_maps:
            names = [output for name in names for output in maps.outputs(name)]
        return names

    def loaded_as(self, stream: str) -> list[str]:
        """The names under which the loader gets a stream: none, if it is dropped on the way."""
        return self.mapped_as(self.extracted_as(stream))

    def loaded_columns(self, stream: Stream) -> tuple[Column, ...]:
        columns, names = stream.columns, [stream.id]
        for maps in (self._extractor_maps, *self.stream_maps, self._loader_maps):
            columns = maps.columns(names[0], columns) if names else ()
            names = maps.outputs(names[0]) if names else []
        return columns

    def tables(self, stream: str) -> list[Table]:
        """Where the loader may keep a stream, likeliest first."""
        return [table for name in self.loaded_as(stream) for table in self.tables_named(name)]

    def tables_named(self, name: str) -> tuple[Table, ...]:
        """The same for one of the names under which the loader gets it."""
        stored_as = self._loader_maps.outputs(name)
        return tuple(table for each in stored_as for table in tables_for(each, self._destination))

    def catalog_problems(self, catalog: Catalog) -> list[tuple[Problem, bool]]:
        """Against all of a catalog: a key for a stream or column that is left out is no slip."""
        own, last = self._extractor_maps, self._loader_maps
        if not (self.mappers or own.is_given or last.is_given):
            return []
        pairs = zip(streams_of(catalog, with_columns=False), catalog["streams"], strict=True)
        streams = [replace(s, columns=columns_of(entry.get("schema"))) for s, entry in pairs]
        problems = _inline_slips(self.pair.extractor, own, streams)
        streams = after(own, streams) if own.is_given else streams
        problems += self.mapping_problems(streams)
        for maps in self.stream_maps if last.is_given else ():
            streams = after(maps, streams)
        return problems + _inline_slips(self.pair.loader, last, streams)

    def table_name(self, stream: str) -> str | None:
        table = next(iter(self.tables(stream)), None)
        return ".".join(filter(None, [table.schema, table.name])) if table else None

    def mapping_problems(self, streams: Sequence[Stream]) -> list[tuple[Problem, bool]]:
        """Keys of `stream_maps` that do nothing to these streams, and whether each is fatal."""
        found = faults(self.stream_maps, streams)
        return [(self._problem(fault), fault.advice is not None) for fault in found]

    def refuse_faults_so_far(self, streams: Sequence[Stream]) -> None:
        """For an extractor with no catalog, whose streams are known only as they appear."""
        self._refuse(faults(self.stream_maps, streams, is_complete=False))

    def refuse_other_name(self, stream: Stream, sent_as: str) -> None:
        """For a stream that has two names in the catalog, once the extractor has used one."""
        for other in {stream.id, stream.name} - {sent_as}:
            self._refuse(misnamed(self.stream_maps, sent_as, other))

    def refuse_unmapped_batches(self, batched: Iterable[str]) -> None:
        """The SDK writes the rows of a batch file as it read them, whatever its maps say."""
        for name in batched:
            for entry in self._extractor_maps.entries:
                is_meant = name == entry.alias or entry.matches(name)
                if is_meant and (entry.expressions or entry.drops_other_columns):
                    raise ConfigurationError(
                        f"The {self.pair.extractor} sends '{name}' as batch files, to which its "
                        "`stream_maps` do not apply.",
                        "Remove its `batch_config`, or the data would be loaded unchanged.",
                        self.pair.extractor.location,
                    )

    def _refuse(self, found: Iterable[Fault]) -> None:
        for problem in map(self._problem, found):
            raise ConfigurationError.of(problem)

    def _problem(self, fault: Fault) -> Problem:
        mapping = self.pair.mappings[fault.mapping]
        return Problem(
            f"For the {self.pair.extractor}, the key '{fault.key}' of the mapping "
            f"'{mapping.name}' {fault.what}.",
            fault.advice,
            getattr(mapping.config.get("stream_maps"), "location", mapping.mapper.location),
        )

    @cached_property
    def _extractor_maps(self) -> StreamMaps:
        return StreamMaps(self.extractor.config())

    @cached_property
    def _loader_maps(self) -> StreamMaps:
        return StreamMaps(self.loader.config())

    @cached_property
    def _destination(self) -> Destination:
        plugin = self.loader.plugin
        return Destination(
            loader=f"{plugin.definition.name} {plugin.executable.rpartition('/')[2]}",
            variant=plugin.definition.variant,
            pip_url=plugin.pip_url or "",
            config=self.loader.config(),
            target_schema=self.loader.settings.get("_target_schema"),
        )


def _inline_slips(
    plugin: Plugin, maps: StreamMaps, streams: Sequence[Stream]
) -> list[tuple[Problem, bool]]:
    """A plugin's own maps serve every pair that it is in, so only a near miss is a slip."""
    slips = []
    for fault in faults([maps], streams, is_complete=False) if maps.is_given else ():
        message = f"In the `stream_maps` of the {plugin}, the key '{fault.key}' {fault.what}."
        slips.append((Problem(message, fault.advice, plugin.location), True))
    return slips


def _pipeline_variables(*earlier: ResolvedPlugin) -> dict[str, str]:
    return {name: value for each in earlier for name, value in each.pipeline_variables().items()}
