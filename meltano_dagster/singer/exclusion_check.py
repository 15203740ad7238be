"""The exclusions of `select`, such as `!users.email`, and the proof that each finds its aim."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.catalog import CatalogEntry, properties_of
from meltano_dagster.singer.likeness import Twins, letters
from meltano_dagster.singer.rules import ColumnKind, Pattern, PatternIndex, is_glob
from meltano_dagster.singer.unmatched import (
    KEY,
    Evidence,
    Matches,
    Unmatched,
    entry_for,
    hints,
    holding,
    note,
    subject,
)

_WHOLE = ("*",)


class Exclusions:
    """An extractor's exclusions, and the columns that they keep out of each stream."""

    def __init__(self, select: Sequence[Any]) -> None:
        patterns = {text: Pattern.parse(text) for text in select}
        self.texts = [text for text, each in patterns.items() if each.excludes]
        self.of_streams = {t: patterns[t] for t in self.texts if patterns[t].path == _WHOLE}
        self.of_columns = {t: patterns[t] for t in self.texts if t not in self.of_streams}
        self.named = {(each.stream, *each.path) for each in patterns.values() if not each.excludes}
        """The streams and columns that `select` includes, as it writes them."""
        self._texts = [*self.of_columns, *self.of_streams]
        self._index = PatternIndex([patterns[text] for text in self._texts])

    def naming(self, stream: str) -> list[str]:
        """Those that name a stream, as a whole or for a column."""
        return [self._texts[number] for number in sorted(self._index.numbers_for(stream))]

    def matches(self, stream: str, schema: Any) -> Iterator[tuple[str, str, ColumnKind]]:
        """Each exclusion with a column of the schema that it names."""
        numbers = {n for n in self._index.numbers_for(stream) if n < len(self.of_columns)}
        for number, column, kind in self._index.within(schema, numbers):
            yield self._texts[number], column, kind

    def columns(self, stream: str, schema: Any, kept: Collection[str]) -> dict[str, ColumnKind]:
        """The excluded columns of a schema, less the properties that are `kept`."""
        return {
            column: kind
            for _, column, kind in self.matches(stream, schema)
            if not (kind is ColumnKind.PROPERTY and column in kept)
        }

    def as_written(self, stream: str) -> tuple[set[str], set[str]]:
        """The columns of a stream that are excluded by name, and the globs for its own columns."""
        paths = [self.of_columns[t].path for t in self.naming(stream) if t in self.of_columns]
        names = {".".join(path) for path in paths if not is_glob("".join(path))}
        return names, {path[0] for path in paths if len(path) == 1} - names


@dataclass(frozen=True)
class Exposed:
    """A stream that would be loaded, and that no mapping limits to the columns which it names."""

    id: str
    schema: Any
    left_out: Collection[str]
    """The columns that are not selected, or that an exclusion or a block takes out."""
    key: Collection[str] = ()
    is_new: bool = False
    new_columns: Collection[str] = ()

    @cached_property
    def columns(self) -> list[str]:
        """Those that are loaded, with the properties inside them: `profile.phone`."""
        return list(_paths(self.schema, self.left_out))


def _paths(schema: Any, left_out: Collection[str], prefix: str = "") -> Iterator[str]:
    for name, child in properties_of(schema):
        if prefix + name not in left_out:
            yield prefix + name
            yield from _paths(child.get("items", child), left_out, f"{prefix}{name}.")


def selected_columns(entry: CatalogEntry) -> set[str]:
    """Those that a catalog selects. `metadata` may do so again after an exclusion."""
    entries = entry.get("metadata") or ()
    return {".".join(e["breadcrumb"][1::2]) for e in entries if e["metadata"].get("selected")}


def note_exclusions(matches: Matches, exclusions: Exclusions, stream: str, schema: Any) -> None:
    """Add the exclusions that name a stream, and under `KEY` those that find a column in it."""
    for text in exclusions.naming(stream):
        note(matches, text, KEY if text in exclusions.of_streams else "stream", ())
    for text, _, kind in exclusions.matches(stream, schema):
        if kind is not ColumnKind.UNLISTED:
            note(matches, text, KEY, [stream])


def excluded_keys(exclusions: Exclusions, stream: str, keys: Collection[str]) -> Iterator[Refusal]:
    """A loader needs a stream's key, and a tap its replication key, so neither can be left out."""
    schema = {"properties": {name: {"type": "string"} for name in sorted(keys)}}
    for text, column, _ in exclusions.matches(stream, schema):
        if column in keys:
            yield Refusal(
                "excluded-key",
                f"the exclusion '{text}' names a key or a replication key, which would be loaded:",
                {stream: column},
                ["Narrow or remove the exclusion. To hide a key, hash it in a mapping."],
            )


def unmatched_exclusions(
    exclusions: Exclusions, streams: Sequence[Exposed], evidence: Evidence
) -> Iterator[Unmatched]:
    """The exclusions that miss what they are for, while these streams would be loaded."""
    patterns = exclusions.of_columns | exclusions.of_streams
    astray: dict[str, list[str]] = defaultdict(list)
    for text, pattern in patterns.items():
        if text not in evidence.now:
            astray[pattern.stream].append(text)
    twins = Twins(astray)
    scopes: dict[str, list[Exposed]] = defaultdict(list)
    explained: set[str] = set()
    for stream in streams:
        near = [text for name in twins.of(stream.id) for text in astray[name]]
        missing = [t for t in exclusions.naming(stream.id) if not _has(evidence.now, t, stream)]
        for text in (*missing, *near):
            scopes[text].append(stream)
        for slip in _misspelt(exclusions, [*missing, *near], stream, evidence):
            explained.update(slip.entries)
            yield slip
        lost = [text for text in missing if _has(evidence.before, text, stream)]
        yield from _renamed(exclusions, lost, astray, stream, evidence)
    strays = [t for t in patterns if evidence.is_stray(t) and t not in explained]
    yield from _stray(exclusions, strays, scopes, streams, evidence)


def _has(matches: Matches, text: str, stream: Exposed) -> bool:
    return stream.id in matches.get(text, {}).get(KEY, ())


def _unnamed(exclusions: Exclusions, stream: Exposed, evidence: Evidence) -> list[str]:
    """The loaded columns that neither `select` nor `unmatched` names in full."""
    return [
        column
        for column in stream.columns
        if (stream.id, *column.split(".")) not in exclusions.named
        if entry_for(stream.id, column) not in evidence.listed
    ]


def _misspelt(
    exclusions: Exclusions, texts: Sequence[str], stream: Exposed, evidence: Evidence
) -> Iterator[Unmatched]:
    """Of these exclusions, which find nothing in a stream, those that would but for spelling."""
    has_columns = any(text in exclusions.of_columns for text in texts)
    unnamed = _unnamed(exclusions, stream, evidence) if has_columns else []
    by_letters = {letters(column): column for column in unnamed}
    for text in texts:
        if text in exclusions.of_streams:
            meant = None if stream.id in evidence.listed or text in evidence.now else stream.id
            own = []
        else:
            column = by_letters.get(letters(".".join(exclusions.of_columns[text].path)))
            meant = column and entry_for(stream.id, column)
            own = [text] if evidence.is_stray(text) else []
        if meant:
            reason = f"the exclusion '{text}' does not match '{meant}', which would be loaded."
            remedy = "If that is what it should keep out, correct it."
            yield Unmatched("misspelt-name", reason, {stream.id: ""}, [remedy], None, [*own, meant])


def _renamed(
    exclusions: Exclusions,
    lost: Sequence[str],
    astray: Mapping[str, Sequence[str]],
    stream: Exposed,
    evidence: Evidence,
) -> Iterator[Unmatched]:
    """An exclusion that has lost its column or that column's stream, while a new one is loaded."""
    new: list[str] = []
    if stream.is_new and stream.id not in evidence.listed:
        texts = (text for each in astray.values() for text in each)
        lost = [text for text in texts if evidence.streams_before(text)]
        new = [stream.id]
    elif lost and stream.new_columns:
        unnamed = _unnamed(exclusions, stream, evidence)
        new = [entry_for(stream.id, column) for column in unnamed if column in stream.new_columns]
    if lost and new:
        reason = f"the exclusion '{lost[0]}' has lost its column, and '{new[0]}' would be loaded."
        remedy = "If that is its new name, exclude it."
        yield Unmatched("renamed", reason, {stream.id: ""}, [remedy], None, new)


def _stray(
    exclusions: Exclusions,
    texts: Sequence[str],
    scopes: Mapping[str, Sequence[Exposed]],
    streams: Sequence[Exposed],
    evidence: Evidence,
) -> Iterator[Unmatched]:
    """The exclusions of columns that match none.

    Each may be for the streams that it names, or else for those that have its column, or for any.
    """
    if not texts:
        return
    unnamed = {stream.id: _unnamed(exclusions, stream, evidence) for stream in streams}
    at_risk = {s.id for s in streams if not s.columns or set(unnamed[s.id]).difference(s.key)}
    having: dict[str, list[str]] = defaultdict(list)
    for stream, columns in unnamed.items():
        for column in columns:
            having[column].append(stream)
    aims: dict[str, str] = {}
    suspects: set[str] = set()
    for text in texts:
        pattern = exclusions.of_columns.get(text)
        aim = ".".join(pattern.path) if pattern else text[1:]  # A bare `!email` names a stream.
        found: Collection[str] = having.get(aim, ())
        if pattern and (text in scopes or text in evidence.now):
            found = [stream.id for stream in scopes.get(text, ())]
        elif pattern and evidence.is_whole and not found:
            found = at_risk
        if found is at_risk or not at_risk.isdisjoint(found):
            aims[text] = aim
            suspects |= at_risk.intersection(found) if suspects != at_risk else set()
    if suspects:
        what, match = subject("exclusion", list(aims))
        columns = list(dict.fromkeys(c for stream in sorted(suspects) for c in unnamed[stream]))
        refusal = Unmatched("unmatched", f"{what} {match} no column.", holding(sorted(suspects)))
        yield replace(refusal, remedies=hints(list(aims.values()), columns), entries=list(aims))
