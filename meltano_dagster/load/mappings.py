"""The check of a pair's `stream_maps`: against the catalog, and as streams appear."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from meltano_dagster.errors import ConfigurationError, Problem, Warn
from meltano_dagster.load.pipeline import Pipeline
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.singer.catalog import Catalog, Stream, columns_of, streams_of
from meltano_dagster.singer.mapping_check import Fault, after, faults, misnamed
from meltano_dagster.singer.messages import Tally
from meltano_dagster.singer.stream_maps import StreamMaps


def catalog_problems(pipeline: Pipeline, catalog: Catalog) -> list[tuple[Problem, bool]]:
    """Each problem, and whether it is fatal. A key for a stream that is left out is no slip."""
    own, last = pipeline.extractor_maps, pipeline.loader_maps
    if not (pipeline.mappers or own.is_given or last.is_given):
        return []
    pairs = zip(streams_of(catalog, with_columns=False), catalog["streams"], strict=True)
    streams = [replace(s, columns=columns_of(entry.get("schema"))) for s, entry in pairs]
    problems = _inline_slips(pipeline.pair.extractor, own, streams)
    streams = after(own, streams) if own.is_given else streams
    found = faults(pipeline.stream_maps, streams)
    problems += [(_problem(pipeline, fault), fault.advice is not None) for fault in found]
    for maps in pipeline.stream_maps if last.is_given else ():
        streams = after(maps, streams)
    return problems + _inline_slips(pipeline.pair.loader, last, streams)


class MappingWatch:
    """The part of the check that only the extractor's messages allow, before they are passed on.

    `streams` are those that the extractor was asked for, or None if it has no catalog.
    """

    def __init__(self, pipeline: Pipeline, streams: Sequence[Stream] | None) -> None:
        self._pipeline = pipeline
        self._streams = streams
        self._judged: set[str] = set()

    @property
    def is_needed(self) -> bool:
        return bool(self._pipeline.mappers) or self._pipeline.extractor_maps.is_given

    def observe(self, extracted: Tally) -> None:
        """Raise if what the extractor has sent so far would defeat a mapping."""
        self._refuse_unmapped_batches(extracted.batched)
        if not (new := extracted.streams.keys() - self._judged):
            return
        self._judged |= new
        maps = self._pipeline.stream_maps
        if self._streams is None:
            self._refuse(faults(maps, streams_seen(extracted), is_complete=False))
        ids = {stream.id for stream in self._streams or ()}
        for stream in self._streams or ():
            for name in new & {stream.id, stream.id if stream.name in ids else stream.name}:
                for other in {stream.id, stream.name} - {name}:
                    self._refuse(misnamed(maps, name, other))

    def finish(self, extracted: Tally, warn: Warn) -> None:
        """Without a catalog, only the end shows that a key matched nothing."""
        if self._streams is None:
            for fault in faults(self._pipeline.stream_maps, streams_seen(extracted)):
                warn(_problem(self._pipeline, fault))

    def _refuse_unmapped_batches(self, batched: Iterable[str]) -> None:
        """The SDK writes the rows of a batch file as it read them, whatever its maps say."""
        extractor = self._pipeline.pair.extractor
        for name in batched:
            for entry in self._pipeline.extractor_maps.entries:
                is_meant = name == entry.alias or entry.matches(name)
                if is_meant and (entry.expressions or entry.drops_other_columns):
                    raise ConfigurationError(
                        f"The {extractor} sends '{name}' as batch files, to which its "
                        "`stream_maps` do not apply.",
                        "Remove its `batch_config`, or the data would be loaded unchanged.",
                        extractor.location,
                    )

    def _refuse(self, found: Iterable[Fault]) -> None:
        for fault in found:
            raise ConfigurationError.of(_problem(self._pipeline, fault))


def streams_seen(tally: Tally) -> list[Stream]:
    return [Stream(n, n, columns=columns_of(tally.schemas.get(n))) for n in tally.streams]


def _problem(pipeline: Pipeline, fault: Fault) -> Problem:
    mapping = pipeline.pair.mappings[fault.mapping]
    return Problem(
        f"For the {pipeline.pair.extractor}, the key '{fault.key}' of the mapping "
        f"'{mapping.name}' {fault.what}.",
        fault.advice,
        getattr(mapping.config.get("stream_maps"), "location", mapping.mapper.location),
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
