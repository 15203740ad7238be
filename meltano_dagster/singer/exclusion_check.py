"""The exclusions of `select`, such as `!users.email`: what they keep out, and what they miss."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from meltano_dagster.errors import Location
from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.catalog import CatalogEntry, properties_of
from meltano_dagster.singer.filters import Columns
from meltano_dagster.singer.rules import ColumnKind, Pattern, PatternIndex, is_glob
from meltano_dagster.singer.unmatched import (
    Evidence,
    Exposed,
    Mask,
    Unmatched,
    missed_columns,
    missed_streams,
)


class Exclusions:
    """An extractor's exclusions. Each looks for a stream, and most for a column in it."""

    def __init__(self, select: Sequence[Any], evidence: Evidence, where: Location | None) -> None:
        self._evidence = evidence
        parsed = {text: Pattern.parse(text) for text in select}
        self.texts = [text for text, pattern in parsed.items() if pattern.excludes]
        self._patterns = [parsed[text] for text in self.texts]
        self._index = PatternIndex(self._patterns)
        self._included: dict[str, set[str]] = {}
        for each in parsed.values():
            if not each.excludes:
                self._included.setdefault(each.stream, set()).add(".".join(each.path))
        self._of_streams: list[Mask] = []
        self._of_columns: dict[int, Mask] = {}
        for number, (text, pattern) in enumerate(zip(self.texts, self._patterns, strict=True)):
            title, column = f"the exclusion '{text}'", ".".join(pattern.path)
            if column != "*":
                self._of_columns[number] = Mask(text, text, column, title, where)
            # A bare `!email` names a stream, though a column may be meant.
            hides = frozenset([text[1:] if column == "*" else column])
            mask = Mask(f"{text} stream", text, pattern.stream, title, where, hides)
            self._of_streams.append(replace(mask, is_optional=column == "*"))

    @property
    def name_columns(self) -> bool:
        return bool(self._of_columns)

    def look_into(self, stream: str) -> bool:
        """Whether some name a column of a stream."""
        return bool(self._for_columns(stream))

    def exclude_all_of(self, stream: str) -> bool:
        return bool(self._index.numbers_for(stream) - self._of_columns.keys())

    def kept(self, stream: str, entry: CatalogEntry) -> set[str]:
        """The columns that a catalog selects, as `metadata` may do again after an exclusion."""
        if not self.look_into(stream):
            return set()
        entries = entry.get("metadata") or ()
        return {".".join(e["breadcrumb"][1::2]) for e in entries if e["metadata"].get("selected")}

    def columns(self, stream: str, schema: Any, kept: Collection[str]) -> dict[str, ColumnKind]:
        """The excluded columns of a schema, less the properties that are `kept`."""
        return {
            column: kind
            for _, column, kind in self._index.within(schema, self._for_columns(stream))
            if not (kind is ColumnKind.PROPERTY and column in kept)
        }

    def filter(self, stream: str, listed: set[str], kept: set[str], keys: set[str]) -> Columns:
        """What to take out of a stream's records, of whose excluded columns some are `listed`.

        Many taps send more than their schemas list, so the exclusions also hold as written.
        """
        paths = [self._patterns[number].path for number in self._for_columns(stream)]
        names = {".".join(path) for path in paths if not is_glob("".join(path))}
        globs = {path[0] for path in paths if len(path) == 1} - names
        return Columns((listed | (names - kept)) - keys, globs, kept | keys)

    def excluded_keys(self, stream: str, keys: Collection[str]) -> Iterator[Refusal]:
        """A loader needs a stream's key, and a tap its replication key, so neither can go."""
        schema = {"properties": {name: {"type": "string"} for name in sorted(keys)}}
        numbers = self._for_columns(stream) if keys else set()
        for number, column, _ in self._index.within(schema, numbers):
            mask = self._of_columns[number]
            reason = f"{mask.title} names a key or a replication key, which would be loaded:"
            remedy = "Narrow or remove the exclusion. To hide a key, hash it in a mapping."
            yield Refusal("excluded-key", reason, {stream: column}, [remedy], mask.location)

    def note(self, stream: str, schema: Any) -> None:
        """Add the exclusions that name a stream, and those that find a column in it."""
        for number in self._index.numbers_for(stream):
            self._evidence.note(self._of_streams[number].id, [stream])
        for number, _, kind in self._index.within(schema, self._for_columns(stream)):
            if kind is not ColumnKind.UNLISTED:
                self._evidence.note(self._of_columns[number].id, [stream])

    def exposed(
        self, stream: str, schema: Any, left_out: Collection[str], keys: Collection[str]
    ) -> Exposed:
        """A loaded stream. If `select` names each of its columns, that is an allow-list."""
        loaded = _paths(schema, left_out)
        named = {*keys, *self._included.get(stream, ())}
        columns = [column for column in loaded if column not in named]
        is_limited = not columns and any(column not in keys for column in loaded)
        rules = [self._of_columns[number] for number in sorted(self._for_columns(stream))]
        return Exposed(stream, stream, columns, rules, is_limited=is_limited)

    def missed(self, streams: Sequence[Exposed]) -> Iterator[Unmatched]:
        columns = {column for stream in streams for column in stream.columns}
        masks = [
            replace(mask, is_optional=False) if mask.is_optional and mask.hides <= columns else mask
            for mask in self._of_streams
        ]
        # Of one that holds nothing back, discovery has warned.
        yield from (each for each in missed_streams(masks, streams, self._evidence) if each.streams)
        yield from missed_columns(streams, self._evidence)

    def _for_columns(self, stream: str) -> set[int]:
        return self._index.numbers_for(stream) & self._of_columns.keys()


def _paths(schema: Any, left_out: Collection[str], prefix: str = "") -> list[str]:
    """The columns of a schema, with the properties inside them: `profile.phone`."""
    paths = []
    for name, child in properties_of(schema):
        path = prefix + name
        if path not in left_out:
            paths.append(path)
            if "properties" in child or "items" in child:
                paths += _paths(child.get("items", child), left_out, f"{path}.")
    return paths
