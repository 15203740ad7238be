"""What the maps on a stream's way do that a comparison of its rows must allow for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.singer.stream_maps import StreamMap, StreamMaps

# All that an expression of the Singer SDK's can call for chance or the clock.
_VOLATILE = re.compile(r"\b(fake|Faker|random)\.|\b(rand|randint|now|utcnow|today)\(")


def all_maps(pipeline: Pipeline) -> list[StreamMaps]:
    return [pipeline.extractor_maps, *pipeline.stream_maps, pipeline.loader_maps]


def applied_maps(stages: Sequence[StreamMaps], stream: str) -> Iterator[StreamMap]:
    """Each map that a stream or a copy of it passes, in order."""
    names = [stream]
    for maps in stages:
        yield from (entry for name in names for entry in maps.applied(name))
        names = [output for name in names for output in maps.outputs(name)]


def volatile_columns(stages: Sequence[StreamMaps], stream: str) -> list[str]:
    """The columns that would have other values if the same record passed again."""
    volatile: set[str] = set()
    for entry in applied_maps(stages, stream):
        volatile |= {
            name
            for name, rule in entry.expressions.items()
            if _VOLATILE.search(str(rule.expression)) or rule.reads & volatile
        }
    return sorted(volatile)
