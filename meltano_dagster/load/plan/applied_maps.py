"""The maps on a stream's way through several plugins, and what they do to its rows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from meltano_dagster.singer.stream_maps import StreamMap, StreamMaps

# All that an expression of the Singer SDK's can call for chance or the clock.
_VOLATILE = re.compile(r"\b(fake|Faker|random)\.|\b(rand|randint|now|utcnow|today)\(")
_KEY = "__key_properties__"


def applied_maps(stages: Sequence[StreamMaps], stream: str) -> Iterator[StreamMap]:
    """Each map that a stream or a copy of it meets, in order, with any that drops it."""
    names = [stream]
    for maps in (each for each in stages if each.is_given):
        for name in names:
            yield maps.primary(name)
            yield from (entry for entry in maps.matching(name) if entry.is_copy)
        names = [output for name in names for output in maps.outputs(name)]


def ways_through(stages: Sequence[StreamMaps], stream: str) -> list[tuple[str, list[StreamMap]]]:
    """Each name that a stream comes out under, with the maps that made that form of it."""
    ways: list[tuple[str, list[StreamMap]]] = [(stream, [])]
    for maps in (each for each in stages if each.is_given):
        ways = [
            (output, [*met, entry])
            for name, met in ways
            for entry, output in zip(maps.applied(name), maps.outputs(name), strict=True)
        ]
    return ways


def keys_after(
    stages: Sequence[StreamMaps], stream: str, key: Sequence[str]
) -> dict[str, Sequence[str]]:
    """The key of each stream that comes out. A map can give one, change it or take it away."""
    return {
        name: next((each.directives[_KEY] for each in met[::-1] if _KEY in each.directives), key)
        for name, met in ways_through(stages, stream)
    }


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
