"""Finding the slips that defeat a mapping.

A mapper passes on untouched whatever no key matches, so a typo loads personal data unmasked.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.stream_maps import DROP, StreamMap, StreamMaps

_UNCHANGED = "As it stands, the data that it should change would be loaded unchanged."


@dataclass(frozen=True)
class Fault:
    """`what` completes "The key ... ". One with `advice` stops the run; others are warnings."""

    mapping: int
    key: str
    what: str
    advice: str | None = None


def faults(
    mappings: Sequence[StreamMaps], streams: Sequence[Stream], *, is_complete: bool = True
) -> Iterator[Fault]:
    """Follow the streams through each mapping. If more may come, no key is yet said to be idle."""
    is_sure = is_complete
    for number, maps in enumerate(mappings):
        check = _Check(number, maps, streams)
        for fault in check.stream_faults(is_sure=is_sure):
            if fault.advice or is_complete:
                yield fault
        yield from check.column_faults()
        outputs = sum(len(maps.applied(check.name(stream))) for stream in streams)
        streams = after(maps, streams)
        # Another kind of mapper, or an alias that we cannot read, may make any name.
        is_sure = is_sure and maps.is_given and len(streams) == outputs


def after(maps: StreamMaps, streams: Sequence[Stream]) -> list[Stream]:
    """The streams that leave a mapper, of those whose names can be told."""
    name = _Check(0, maps, streams).name
    return [
        Stream(own, entry.name_for(stream.name) or own, columns=entry.columns(stream.columns))
        for stream in streams
        for entry in maps.applied(name(stream))
        if (own := entry.name_for(stream.id))
    ]


def misnamed(mappings: Sequence[StreamMaps], sent: str, other: str) -> Iterator[Fault]:
    """A catalog gives a stream an ID and a name, and only a message tells which the tap uses."""
    for number, maps in enumerate(mappings):
        for entry in maps.entries:
            is_idle = entry.matches(other) and not entry.matches(sent)
            if is_idle and not entry.is_copy and _would_change(entry, maps, sent):
                what = f"does not match the stream that the extractor sends as '{sent}'"
                yield Fault(number, entry.key, what, f"Did you mean '{sent}'? {_UNCHANGED}")
        if sent not in maps.outputs(sent):
            return


@dataclass(frozen=True)
class _Check:
    number: int
    maps: StreamMaps
    streams: Sequence[Stream]

    def name(self, stream: Stream) -> str:
        """Of a stream's two names, the one that the mapping's author went by."""
        by_name = self.maps.primary(stream.name)
        is_by_name = by_name.matches(stream.name) and not by_name.matches(stream.id)
        return stream.name if is_by_name else stream.id

    def stream_faults(self, *, is_sure: bool) -> Iterator[Fault]:
        idle = [entry for entry in self.maps.entries if not self._matched_by(entry)]
        for entry in self.maps.entries:
            if entry in idle:
                yield self._idle(entry, is_fatal=is_sure and len(idle) == len(self.maps.entries))
            elif entry.key in map(self.name, self._matched_by(entry)) and not entry.is_copy:
                winner = self.maps.primary(entry.key)
                if winner is not entry and not _covers(winner, entry):
                    what = f"has no effect, since the later key '{winner.key}' replaces it"
                    advice = f"Put it after that key, whose rules it must repeat. {_UNCHANGED}"
                    yield Fault(self.number, entry.key, what, advice)

    def column_faults(self) -> Iterator[Fault]:
        """Keys that would drop or overwrite a column, were they spelt like it."""
        known: dict[str, dict[str, None]] = {}
        for stream in self.streams:
            for entry in self.maps.applied(self.name(stream)):
                known.setdefault(entry.key, {}).update((c.name, None) for c in stream.columns)
        for entry in self.maps.entries:
            columns, rules = known.get(entry.key, {}), dict(entry.expressions)
            untouched = [] if entry.drops_other_columns else [c for c in columns if c not in rules]
            for key, expression in rules.items():
                if key not in columns and (meant := _meant_column(key, expression, untouched)):
                    advice = (
                        f"Did you mean '{meant}'? {_UNCHANGED} "
                        f"If that is right, say so with `{meant}: {meant}`."
                    )
                    yield Fault(self.number, key, f"matches no column of '{entry.source}'", advice)

    def _matched_by(self, entry: StreamMap) -> list[Stream]:
        return [s for s in self.streams if entry.matches(s.id) or entry.matches(s.name)]

    def _idle(self, entry: StreamMap, *, is_fatal: bool) -> Fault:
        at_risk = [s for s in self.streams if _would_change(entry, self.maps, self.name(s))]
        meant = near_miss(entry.source, [name for s in at_risk for name in (s.id, s.name)])
        advice = _UNCHANGED if is_fatal else None
        if meant:
            advice = (
                f"Did you mean '{meant}'? {_UNCHANGED} "
                f"If that is right, say so with `{meant}: {{}}`."
            )
        return Fault(self.number, entry.source, "matches no stream", advice)


def _would_change(entry: StreamMap, maps: StreamMaps, stream: str) -> bool:
    """Whether a stream lacks both a key of its own and a glob that does what the entry would."""
    primary = maps.primary(stream)
    has_glob = primary in maps.entries
    return not (has_glob and (primary.key == stream or _covers(primary, entry)))


def _covers(winner: StreamMap, entry: StreamMap) -> bool:
    """Whether one entry lets through no column that another would have changed."""
    if winner.drops_stream:
        return True
    if entry.drops_stream or (entry.drops_other_columns and not winner.drops_other_columns):
        return False
    changed = dict(entry.expressions).keys() - dict(winner.expressions).keys()
    return winner.drops_other_columns or not changed


def _meant_column(key: str, expression: object, columns: Collection[str]) -> str | None:
    if expression in DROP:
        return near_miss(key, columns)
    # An expression may well make a new column from an old one: `email2`, or `tag` from `tags`.
    for name in columns:
        is_same = key.lower() == name.lower()
        if expression != name and (is_same or is_swap(key.lower(), name.lower())):
            return name
    return None


_LEAST_LIKENESS = 0.8
_SHORTEST_WITH_A_SLIP = 4


def near_miss(key: str, names: Iterable[str]) -> str | None:
    """The name that differs from the key only by a slip, by case, or by a `schema-` before it."""
    score, best = max(((_likeness(key, name), name) for name in names), default=(0.0, None))
    return best if score >= _LEAST_LIKENESS else None


def _likeness(key: str, name: str) -> float:
    if fnmatchcase(name.lower(), key.lower()):
        return 2.0
    forms = [(key, name), (key, _without_schema(name)), (_without_schema(key), name)]
    return max(_word_likeness(_words(one), _words(other)) for one, other in forms)


def _word_likeness(ones: list[str], others: list[str]) -> float:
    one, other = "".join(ones), "".join(others)
    if one == other or sorted(ones) == sorted(others):
        return 2.0
    is_slip = _is_one_slip(one, other) or sorted(one) == sorted(other)
    if is_slip and max(len(one), len(other)) >= _SHORTEST_WITH_A_SLIP:
        return 1.0
    # A long word that many names share, such as their schema, does not make two of them alike.
    own = "".join(word for word in ones if word not in others)
    theirs = "".join(word for word in others if word not in ones)
    if own and theirs:
        one, other = own, theirs
    return SequenceMatcher(None, re.sub("ies$", "y", one), re.sub("ies$", "y", other)).ratio()


def _is_one_slip(one: str, other: str) -> bool:
    """A letter missing, added or wrong, or two in the wrong order."""
    a, b = _from_first_difference(one, other)
    return a[1:] in (b, b[1:]) or a == b[1:] or is_swap(one, other)


def is_swap(one: str, other: str) -> bool:
    """Two letters in the wrong order."""
    a, b = _from_first_difference(one, other)
    return len(a) > 1 and a[:2] == b[1::-1] and a[2:] == b[2:] and a[:2].isalpha()


def _from_first_difference(one: str, other: str) -> tuple[str, str]:
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    return one, other


def _without_schema(name: str) -> str:
    return re.split("[-.]", name)[-1]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
