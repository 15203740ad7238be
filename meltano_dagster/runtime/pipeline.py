"""A pair with its settings resolved, and what it does to each stream on the way."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from meltano_dagster.dbt.linking import Destination, Table, tables_for
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.runtime.blocks import Pair
from meltano_dagster.settings.resolver import ResolvedPlugin, Resolver
from meltano_dagster.singer.catalog import Column, Stream
from meltano_dagster.singer.stream_maps import StreamMaps, near_miss

_UNMASKED = "As it stands, the data that it should change would be loaded unchanged."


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
            pair, extractor, mappers, resolver.plugin(pair.loader, _told(extractor, *mappers))
        )

    @property
    def members(self) -> tuple[ResolvedPlugin, ...]:
        return (self.extractor, *self.mappers, self.loader)

    def variables(self) -> dict[str, str]:
        """What a transformer that follows is told."""
        return _told(*self.members)

    @cached_property
    def stream_maps(self) -> list[StreamMaps]:
        return [StreamMaps(mapper.config()) for mapper in self.mappers]

    def loaded_as(self, stream: str) -> list[str]:
        """The names under which the loader gets a stream: none, if a mapping drops it."""
        names = [stream]
        for maps in self.stream_maps:
            names = [output for name in names for output in maps.outputs(name)]
        return names

    def loaded_columns(self, stream: Stream) -> tuple[Column, ...]:
        columns, names = stream.columns, [stream.id]
        for maps in self.stream_maps:
            columns = maps.columns(names[0], columns) if names else ()
            names = maps.outputs(names[0]) if names else []
        return columns

    def tables(self, stream: str) -> list[Table]:
        """Where the loader may keep a stream, likeliest first."""
        return [
            table
            for name in self.loaded_as(stream)
            for table in tables_for(name, self._destination)
        ]

    def mapping_problems(self, streams: Sequence[Stream]) -> list[tuple[Problem, bool]]:
        """Keys of `stream_maps` that match nothing in the catalog, and whether each is fatal."""
        problems: list[tuple[Problem, bool]] = []
        columns = {name: s.columns for s in streams for name in (s.id, s.name)}
        twins = {s.id: s.name for s in streams} | {s.name: s.id for s in streams}
        for mapping, maps in zip(self.pair.mappings, self.stream_maps, strict=True):
            of = f"of the mapping '{mapping.name}'"
            location = getattr(mapping.config.get("stream_maps"), "location", None)
            # A stream goes by two names, and is mapped if either is.
            names = [n for n in columns if maps.maps(n) or not maps.maps(twins.get(n, n))]
            mismatches = maps.mismatches(names)
            matches_nothing = len(mismatches) == len(maps.sources)
            for mismatch in mismatches:
                fatal = matches_nothing or mismatch.meant is not None
                guess = f"Did you mean '{mismatch.meant}'? " if mismatch.meant else ""
                message = (
                    f"The key '{mismatch.key}' {of} matches no stream of {self.pair.extractor}."
                )
                problems.append(
                    (Problem(message, guess + _UNMASKED if fatal else None, location), fatal)
                )
            for name, known in columns.items():
                for mismatch in maps.misspelt_columns(name, [column.name for column in known]):
                    message = f"The key '{mismatch.key}' {of} matches no column of '{name}'."
                    hint = f"Did you mean '{mismatch.meant}'? {_UNMASKED}"
                    problems.append((Problem(message, hint, location), True))
            columns = {
                output: maps.columns(name, known)
                for name, known in columns.items()
                for output in maps.outputs(name)
            }
        return problems

    def refuse_near_misses(self, seen: Collection[str], new: Iterable[str]) -> None:
        """For an extractor with no catalog: judge each stream as it first appears."""
        for mapping, maps in zip(self.pair.mappings, self.stream_maps, strict=True):
            unmapped = [name for name in new if not maps.maps(name)]
            for mismatch in maps.mismatches(seen):
                if meant := near_miss(mismatch.key, unmapped):
                    raise ConfigurationError(
                        f"The key '{mismatch.key}' of the mapping '{mapping.name}' does not match "
                        f"the stream '{meant}'.",
                        f"Did you mean '{meant}'? {_UNMASKED}",
                        mapping.mapper.location,
                    )
            seen = [output for name in seen for output in maps.outputs(name)]
            new = [output for name in new for output in maps.outputs(name)]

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


def _told(*earlier: ResolvedPlugin) -> dict[str, str]:
    return {name: value for each in earlier for name, value in each.pipeline_variables().items()}
