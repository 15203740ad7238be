"""The exclusions of `select`, such as `!users.email`, and the proof that they keep data out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.discovery import Selection
from meltano_dagster.load.drift import Change, Outline, Outlines, outlines_of, types_in
from meltano_dagster.load.pipeline import Pipeline
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer import rules
from meltano_dagster.singer.catalog import CatalogEntry, streams_of
from meltano_dagster.singer.filters import without_columns
from meltano_dagster.singer.likeness import SimilarNames, is_alike, match_sent_names
from meltano_dagster.singer.messages import Tally, key_of
from meltano_dagster.singer.rules import Pattern
from meltano_dagster.singer.stream_maps import Shape


def missed_exclusions(
    extractor: ResolvedPlugin,
    selection: Selection,
    accepted: Outlines | None = None,
    changes: Mapping[str, Change] | None = None,
) -> Iterator[Problem]:
    """The exclusions that match nothing, while something that is loaded seems to be meant.

    Any other is harmless, as in a `select` that several extractors share. `changes` are those
    since the source was `accepted`, if its new columns would be loaded.
    """
    unmatched = [text for text in selection.unmatched_patterns if text.startswith("!")]
    if not unmatched:
        return
    chosen = {stream.id for stream in selection.chosen}
    sent = {name: each for name, each in outlines_of(selection.catalog).items() if name in chosen}
    similar = SimilarNames((name, name) for name in sent)
    for text in unmatched:
        pattern = Pattern.parse(text)
        named = [name for name in sent if fnmatchcase(name.lower(), pattern.stream.lower())]
        for stream in named or similar.like(pattern.stream):
            before, change = (accepted or {}).get(stream), (changes or {}).get(stream, Change())
            if meant := _meant(pattern, stream, sent[stream], before, change.added):
                yield Problem(
                    f"The exclusion '{text}' of the {extractor.plugin} matches nothing, and "
                    f"'{meant}' would be loaded.",
                    "If that is what it should keep out, correct it. If not, remove it.",
                    extractor.settings.where("_select"),
                )
                break


def _meant(
    pattern: Pattern, stream: str, now: Outline, accepted: Outline | None, added: Iterable[str]
) -> str | None:
    """The stream, a column that is named much like the one excluded, or its likely new name."""
    if pattern.path == ("*",):
        return stream
    path = ".".join(pattern.path)
    is_glob = not set(path).isdisjoint("*?[")
    suspects = [
        column
        for column in now.columns
        if fnmatchcase(column.lower(), path.lower()) or (not is_glob and is_alike(path, column))
    ]
    if accepted and any(fnmatchcase(column, path) for column in accepted.known):
        suspects += added
    return f"{stream}.{suspects[0]}" if suspects else None


class ExclusionFilter:
    """The filter that takes excluded columns out of an extractor's records.

    A tap sends them if their inclusion is `automatic`, if it ignores its catalog's choice of
    columns, or if it takes no catalog. A stream's key and its replication key stay.
    """

    def __init__(self, pipeline: Pipeline, selection: Selection | None) -> None:
        settings = pipeline.extractor.settings
        # `select` does not apply to a catalog that is read from a file.
        written = [] if settings["_catalog"] else settings["_select"] or []
        texts = [text for text in written if str(text).startswith("!")]
        self._pipeline = pipeline
        self._selection = selection if selection and selection.flag else None
        self._rules = rules.select_rules(["*.*", *texts])
        of_columns = [each for each in map(Pattern.parse, texts) if each.path != ("*",)]
        self._excluded = rules.excluded_columns(of_columns)
        self.is_needed = bool(of_columns if self._selection else texts)
        self._announced = 0
        self._withheld: dict[str, frozenset[str]] = {}

    def passed(self, block: bytes, extracted: Tally) -> bytes:
        """What may go on, now that the tally has seen this block. Raise to stop the load."""
        for message in extracted.schema_messages[self._announced :]:
            self._announced += 1
            self._note(message)
        if batched := extracted.batched & self._withheld.keys():
            raise self._refusal(
                f"sends '{min(batched)}' as batch files, with a column that `select` excludes",
                "Remove the extractor's `batch_config`.",
            )
        return without_columns(block, self._withheld, keeps_schema=True)

    def _note(self, message: Mapping[str, Any]) -> None:
        name, schema = message["stream"], message.get("schema")
        entry = self._listed(name) if self._selection else self._unlisted(name, schema)
        if not (entry and (columns := self._excluded(entry))):
            return
        [stream] = streams_of({"streams": [entry]}, with_columns=False)
        keys = (*key_of(message.get("key_properties")), *key_of(message.get("bookmark_properties")))
        columns -= {*keys, *stream.key_properties, stream.replication_key}
        if not Shape.of(name, schema).is_open:  # Then a tap that heeds its catalog costs nothing.
            columns &= types_in(schema).keys()
        if columns:
            self._withheld[name] = frozenset(columns)

    def _listed(self, name: str) -> CatalogEntry | None:
        """The catalog's entry for a stream, under whichever name it is sent."""
        assert self._selection
        if name not in self._entries:
            name = next(iter(match_sent_names(self._selection.chosen, [name])), name)
        return self._entries.get(name)

    @cached_property
    def _entries(self) -> dict[str, CatalogEntry]:
        assert self._selection
        by_id = {entry["tap_stream_id"]: entry for entry in self._selection.catalog["streams"]}
        return {stream.name: by_id[stream.id] for stream in self._selection.chosen} | by_id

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
