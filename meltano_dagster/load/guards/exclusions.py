"""The exclusions of `select`, such as `!users.email`, and the proof that they keep data out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase, translate
from functools import cached_property
from itertools import chain
from typing import Any

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.guards.drift import Change, Outlines, outlines_of
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer import rules
from meltano_dagster.singer.catalog import CatalogEntry, streams_of, takes_more
from meltano_dagster.singer.filters import ColumnFilter, Columns
from meltano_dagster.singer.likeness import SentNames, SimilarNames, is_alike, is_variant
from meltano_dagster.singer.messages import Tally, key_of
from meltano_dagster.singer.rules import ColumnKind, Pattern, is_glob


class _Exclusions:
    """An extractor's exclusions, and the columns that they keep out of each stream."""

    def __init__(self, extractor: ResolvedPlugin) -> None:
        settings = extractor.settings
        # `select` does not apply to a catalog that is read from a file.
        written = [] if settings["_catalog"] else settings["_select"] or []
        self.texts = [text for text in written if str(text).startswith("!")]
        self.of_columns = [each for each in map(Pattern.parse, self.texts) if each.path != ("*",)]
        self._index = rules.PatternIndex(self.of_columns)

    def columns(self, entry: CatalogEntry, schema: Any) -> dict[str, ColumnKind]:
        """Those of a schema, less the stream's keys and any that `metadata` selects again."""
        numbers = self._index.numbers_for(entry["tap_stream_id"])
        if not (matches := list(self._index.within(schema, numbers))):
            return {}
        keys, selected = _keys(entry), _selected(entry)
        return {
            column: kind
            for _, column, kind in matches
            if column not in keys and not (kind is ColumnKind.PROPERTY and column in selected)
        }

    def as_written(self, entry: CatalogEntry) -> tuple[set[str], set[str]]:
        """The columns of a stream that are excluded by name, and the globs for its own columns."""
        paths = [self.of_columns[n].path for n in self._index.numbers_for(entry["tap_stream_id"])]
        names = {".".join(path) for path in paths if not is_glob("".join(path))}
        return names, {path[0] for path in paths if len(path) == 1} - names


def _keys(entry: CatalogEntry) -> set[str]:
    [stream] = streams_of({"streams": [entry]}, with_columns=False)
    return {*stream.key_properties, *filter(None, [stream.replication_key])}


def _selected(entry: CatalogEntry) -> set[str]:
    entries = entry.get("metadata") or ()
    return {".".join(e["breadcrumb"][1::2]) for e in entries if e["metadata"].get("selected")}


def missed_exclusions(
    extractor: ResolvedPlugin,
    selection: Selection,
    accepted: Outlines | None = None,
    changes: Mapping[str, Change] | None = None,
    blocked: Mapping[str, frozenset[str]] | None = None,
) -> Iterator[Problem]:
    """The exclusions that match nothing, while something that is loaded seems to be meant.

    Any other is harmless, as in a `select` that several extractors share. `changes` are those
    since the source was `accepted`, and `blocked` has its new columns that are held back.
    """
    unmatched = [text for text in selection.unmatched_patterns if text.startswith("!")]
    if not unmatched:
        return
    loaded = _Loaded(
        _Exclusions(extractor), selection, accepted or {}, changes or {}, blocked or {}
    )
    for text in unmatched:
        suspects = loaded.meant_by(Pattern.parse(text))
        if "." not in text and not is_glob(text):  # `!email` names a stream, and no column.
            suspects = chain(suspects, loaded.columns_named(text[1:]))
        if meant := next(suspects, None):
            yield Problem(
                f"The exclusion '{text}' of the {extractor.plugin} matches nothing, and "
                f"'{meant}' would be loaded.",
                "If that is what it should keep out, correct it. If not, remove it.",
                extractor.settings.where("_select"),
            )


class _Loaded:
    """The streams and columns that would be loaded, among which an exclusion's aim is sought."""

    def __init__(
        self,
        exclusions: _Exclusions,
        selection: Selection,
        accepted: Outlines,
        changes: Mapping[str, Change],
        blocked: Mapping[str, frozenset[str]],
    ) -> None:
        self._blocked = blocked
        self._exclusions, self._accepted, self._changes = exclusions, accepted, changes
        chosen = {stream.id for stream in selection.chosen}
        entries = (each for each in selection.catalog["streams"] if each["tap_stream_id"] in chosen)
        self._entries = {entry["tap_stream_id"]: entry for entry in entries}
        self._folded = {name: _folded(name) for name in self._entries}
        self._columns: dict[tuple[str, ...], dict[str, str]] = {}

    def meant_by(self, pattern: Pattern) -> Iterator[str]:
        stream, path = pattern.stream, pattern.path
        if named := self._named(stream):
            yield from self._meant_in(named, pattern)
            return
        # A glob such as `users_*` is as like `users` as a slip is, so a column must bear it out.
        if not (is_glob(stream) and path == ("*",)):
            yield from self._meant_in(tuple(self._similar.like(stream)), pattern)
        for end in range(1, len(path) + 1):  # As `public.users.email`, for `public-users`.
            longer = Pattern(".".join((stream, *path[:end])), path[end:] or ("*",), True)
            yield from self._meant_in(self._named(longer.stream), longer)

    def columns_named(self, name: str) -> Iterator[str]:
        if stream := self._columns_of(tuple(self._entries)).get(name):
            yield f"{stream}.{name}"

    @cached_property
    def _similar(self) -> SimilarNames[str]:
        return SimilarNames((name, name) for name in self._entries)

    def _named(self, pattern: str) -> tuple[str, ...]:
        matches = re.compile(translate(_folded(pattern))).match
        return tuple(name for name, folded in self._folded.items() if matches(folded))

    def _meant_in(self, streams: tuple[str, ...], pattern: Pattern) -> Iterator[str]:
        """The streams, a column that is named much like the one excluded, or its new name."""
        if pattern.path == ("*",):
            yield from streams
            return
        path = ".".join(pattern.path)
        # Among the columns of every stream, one such as `cash` is like `hash` by chance.
        is_like = is_variant if is_glob(pattern.stream) else is_alike
        matches, is_exact = re.compile(translate(path.lower())).match, not is_glob(path)
        columns = self._columns_of(streams)
        for column, stream in columns.items():
            if matches(column.lower()) or (is_exact and is_like(path, column)):
                yield f"{stream}.{column}"
        # A glob finds nothing inside a column whose properties are not listed.
        outer = path.rpartition(".")[0]
        is_listed = any(column.startswith(f"{outer}.") for column in columns if outer)
        if outer in columns and not (is_exact or is_listed):
            yield f"{columns[outer]}.{outer}"
        for stream in filter(self._changes.__contains__, streams):
            before = self._accepted.get(stream)
            if before and any(fnmatchcase(column, path) for column in before.known):
                loaded = self._columns_of((stream,))
                yield from (f"{stream}.{c}" for c in self._changes[stream].added if c in loaded)

    def _columns_of(self, streams: tuple[str, ...]) -> dict[str, str]:
        """Each column that these streams would load, with the first stream that has it."""
        if streams not in self._columns:
            found = self._columns.setdefault(streams, {})
            entries = [self._entries[name] for name in streams]
            for name, outline in outlines_of({"streams": entries}).items():
                entry = self._entries[name]
                excluded = self._exclusions.columns(entry, entry.get("schema"))
                out = tuple(f"{column}." for column in (*excluded, *self._blocked.get(name, ())))
                for column in outline.columns:
                    if not f"{column}.".startswith(out):
                        found.setdefault(column, name)
        return self._columns[streams]


def _folded(stream: str) -> str:
    return stream.lower().replace(".", "-")


class ExclusionFilter:
    """The filter that takes excluded columns out of an extractor's records.

    A tap sends them if their inclusion is `automatic`, if it ignores its catalog's choice of
    columns, if it takes no catalog, or if its schema lacks them. A stream's key and its
    replication key stay.
    """

    def __init__(self, pipeline: Pipeline, selection: Selection | None) -> None:
        self._pipeline = pipeline
        self._selection = selection if selection and selection.flag else None
        self._exclusions = exclusions = _Exclusions(pipeline.extractor)
        self._rules = rules.select_rules(["*.*", *exclusions.texts])
        self.is_needed = bool(exclusions.of_columns if self._selection else exclusions.texts)
        self._filter = ColumnFilter(keeps_schema=True)
        self._unfit_for_batches: set[str] = set()

    def passed(self, block: bytes, extracted: Tally) -> bytes:
        """What may go on, now that the tally has seen this block. Raise to stop the load."""
        for message in extracted.new_schemas:
            self._note(message)
        if batched := extracted.batched & self._unfit_for_batches:
            raise self._refusal(
                f"sends '{min(batched)}' as batch files, with a column that `select` excludes",
                "Remove the extractor's `batch_config`.",
            )
        return self._filter.passed(block)

    def _note(self, message: Mapping[str, Any]) -> None:
        name, schema = message["stream"], message.get("schema")
        entry = self._listed(name) if self._selection else self._unlisted(name, schema)
        entry = entry or {"tap_stream_id": name, "schema": schema or {}}
        keys = {*key_of(message.get("key_properties")), *key_of(message.get("bookmark_properties"))}
        kinds = self._exclusions.columns(entry, entry.get("schema"))
        inner = [c for c, kind in kinds.items() if "." in c and kind is not ColumnKind.PROPERTY]
        if inner and self._pipeline.extractor_maps.flattening_depth:
            raise self._refusal(
                f"flattens its records, so '{name}.{inner[0]}' cannot be taken out of them",
                "Exclude the whole column, or have a mapper or the loader flatten them.",
            )
        listed = kinds.keys() - keys
        columns = self._exclusions.columns(entry, schema).keys() - keys
        self._refuse_rules_that_read(name, columns)
        columns |= listed if takes_more(schema) else set()
        # Many taps send more than their schemas list, so the exclusions hold as they are written.
        names, globs = self._exclusions.as_written(entry)
        if columns or listed or names or globs:
            kept = keys | _keys(entry) | _selected(entry)
            self._filter.withhold(name, Columns(columns | listed | (names - kept), globs, kept))
        # The SDK writes every column into a batch file, unless its query of a table leaves it out.
        destination = self._pipeline.destination
        loads_by_schema = destination.family.is_known and not destination.writes_files
        if columns or (listed and not (entry.get("table_name") or loads_by_schema)):
            self._unfit_for_batches.add(name)

    def _refuse_rules_that_read(self, name: str, columns: set[str]) -> None:
        """Name the cause, where the next maps would fail for want of an excluded column."""
        maps = next(iter(self._pipeline.stream_maps), self._pipeline.loader_maps)
        for entry in maps.applied(name) if columns else ():
            for rule in entry.expressions.values():
                if needed := rule.reads & columns:
                    raise self._refusal(
                        f"has '{name}.{min(needed)}' excluded by its `select`, but the rule for "
                        f"'{rule.column}' in `stream_maps` reads it",
                        "Remove the exclusion, and have the mapping hide or drop that column.",
                    )

    def _listed(self, name: str) -> CatalogEntry | None:
        """The catalog's entry for a stream, under whichever name it is sent."""
        return self._entries.get(name) or self._entries.get(self._sent_names.id_of(name) or name)

    @cached_property
    def _sent_names(self) -> SentNames:
        assert self._selection
        return SentNames(self._selection.chosen)

    @cached_property
    def _entries(self) -> dict[str, CatalogEntry]:
        assert self._selection
        by_id = {entry["tap_stream_id"]: entry for entry in self._selection.catalog["streams"]}
        renamed = {
            name: by_id[stream.id]
            for stream in self._selection.chosen
            for name in (stream.name, *self._pipeline.extracted_as(stream.id))
        }
        return renamed | by_id

    def _unlisted(self, name: str, schema: Any) -> CatalogEntry:
        """The entry that a stream would have had, if the extractor took a catalog."""
        entry: CatalogEntry = {"tap_stream_id": name, "schema": schema or {}}
        rules.apply_rules({"streams": [entry]}, self._rules)
        if not entry["selected"] and self._pipeline.mapped_as([name]):
            raise self._refusal(
                f"takes no catalog, and so sends the stream '{name}', which `select` excludes",
                f"Drop it with `{name}: __NULL__` in a mapping. If it is to be loaded, remove "
                "the exclusion.",
            )
        return entry

    def _refusal(self, reason: str, hint: str) -> ConfigurationError:
        extractor = self._pipeline.extractor
        where = extractor.settings.where("_select")
        return ConfigurationError(f"The {extractor.plugin} {reason}.", hint, where)
