"""A plugin's maps as masks: each key looks for a stream, and each of its rules for a column."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

from meltano_dagster.errors import Location
from meltano_dagster.project.yaml.read import where_in
from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.likeness import letters
from meltano_dagster.singer.stream_maps import Rule, Shape, StreamMap, StreamMaps
from meltano_dagster.singer.unmatched import (
    Evidence,
    Exposed,
    Mask,
    Unmatched,
    entry_for,
    missed_columns,
    missed_streams,
)

NESTED = (
    "A rule cannot reach inside '{}'. Drop or overwrite all of it, or leave the property out with "
    "the extractor's `select`."
)


class MapMasks:
    """The masks of one plugin's maps, which `title` names."""

    def __init__(self, maps: StreamMaps, title: str, evidence: Evidence) -> None:
        self.maps, self.title, self.evidence = maps, title, evidence
        self._makers = {entry.name_for(entry.source): entry.key for entry in maps.entries}
        self._keys = list(map(self._key, maps.entries))
        self._rules = {entry: list(self._rules_of(entry)) for entry in maps.entries}

    def note(self, shapes: Sequence[Shape]) -> None:
        """Add what each key and rule matches. A rule that only reads a column has no streams."""
        evidence = self.evidence
        seen: dict[StreamMap, set[str]] = defaultdict(set)
        overruled: set[tuple[StreamMap, StreamMap]] = set()
        for shape in shapes:
            primary = self.maps.primary(shape.name)
            overruled.update((entry, primary) for entry in self.maps.matching(shape.name))
            columns = {*shape.properties, *shape.removed}
            for entry in self.maps.matching(shape.name):
                # The loss of a stream that a glob happens to match, and nobody loads, is nothing.
                streams = [shape.origin] if shape.is_selected or not entry.is_glob else []
                evidence.note(entry.key, streams)
                for column in entry.rules.keys() & columns:
                    if all(map(shape.lists, entry.rules[column].paths)):
                        evidence.note(entry_for(entry.key, column), streams)
                seen[entry] |= columns
        for entry, columns in seen.items():
            for name, rule in entry.expressions.items():
                if rule.reads_all or not rule.reads.isdisjoint(columns):
                    evidence.note(entry_for(entry.key, name))
        for loser, winner in overruled:  # A null may waive the new column of an earlier key.
            for name in loser.expressions.keys() & winner.rules.keys() - winner.expressions.keys():
                if not evidence.now.get(entry_for(loser.key, name)):
                    evidence.note(entry_for(winner.key, name))

    def note_as_before(self, but: Set[str]) -> None:
        """Take each key to match what it has before, `but` for some streams."""
        for key in (entry.key for entry in self.maps.entries):
            if streams := self.evidence.before.get(key, set()) - but:
                self.evidence.note(key, streams)

    def missed(self, shapes: Sequence[Shape]) -> Iterator[Refusal]:
        applied = [(shape, entry) for shape in shapes for entry in self.maps.applied(shape.name)]
        streams = [self._exposed(shape, entry) for shape, entry in applied]
        yield from missed_streams(self._keys, streams, self.evidence)
        yield from missed_columns(streams, self.evidence)
        for shape, entry in applied:
            yield from self._hashes_beside(shape, entry)

    def unchecked(self, why: str) -> Refusal:
        remedy = "Look at what it loads before you rely on it, and again when the source changes."
        reason = f"the work of {self.title} is unchecked. {why}"
        return Refusal("unchecked-mapping", reason, {}, [remedy])

    def _hashes_beside(self, shape: Shape, entry: StreamMap) -> Iterator[Unmatched]:
        """The rules that add a hash of a column, unless that is a key, and leave it in clear too.

        `email_hash: md5(email)` says by its name that it is a further column, and `emial` does not.
        """
        for name, rule in entry.expressions.items():
            id_, column = entry_for(entry.key, name), rule.hashes
            if column is None or column in shape.keys or f"_{column}_" in f"_{name}_":
                continue
            if id_ in self.evidence.listed or name in shape.properties or name.startswith("_"):
                continue
            if column in shape.properties and entry.passes(column):
                what = f"adds a hash, and '{column}' passes unchanged beside it"
                remedy = (
                    f"To hide '{column}', give the rule that name, or add `{column}: __NULL__`."
                )
                reason, held = f"{self.subject(entry.key, name)} {what}.", {shape.origin: ""}
                line = self.where(entry.key, name)
                yield Unmatched("hash-beside", reason, held, [remedy], line, [id_])

    def where(self, key: str, rule: str | None = None) -> Location | None:
        setting = self.maps.config.get("stream_maps") or {}
        definition = setting.get(key) if isinstance(setting, Mapping) else None
        line = where_in(definition, rule) if rule and definition else None
        return line or where_in(setting, key)

    def subject(self, key: str, rule: str | None = None) -> str:
        what = f"the key '{key}'" if rule is None else f"the rule '{rule}' under '{key}'"
        return f"{what} of {self.title}"

    def _key(self, entry: StreamMap) -> Mask:
        key, hint = entry.key, None
        if self._makers.get(key, key) != key:
            hint = f"These maps only make '{key}'. Put its rules under '{self._makers[key]}'."
        hides = frozenset(name for name, rule in entry.rules.items() if rule.hides)
        title, line = self.subject(key), self.where(key)
        return Mask(key, key, entry.source, title, line, hides, is_key=True, hint=hint)

    def _rules_of(self, entry: StreamMap) -> Iterator[Mask]:
        for name, rule in entry.rules.items():
            if rule.copies and letters(rule.copies) == letters(name):
                continue  # It keeps a column, perhaps under another spelling.
            id_ = entry_for(entry.key, name)
            title, line = self.subject(entry.key, name), self.where(entry.key, name)
            # Taps add the `_sdc_` columns as they send.
            is_optional = name.startswith("_sdc_" if rule.drops else "_")
            yield Mask(id_, id_, name, title, line, is_optional=is_optional, hint=_hint(rule))

    def _exposed(self, shape: Shape, entry: StreamMap) -> Exposed:
        # A rule with paths leaves the rest of its column as it is.
        partly = [name for name, rule in entry.expressions.items() if rule.paths]
        return Exposed(
            shape.origin,
            shape.name,
            [*filter(entry.passes, shape.properties), *partly],
            self._rules.get(entry, ()),
            kept=[name for name, rule in entry.expressions.items() if not rule.hides],
            has_own_key=self.maps.primary(shape.name).key == shape.name,
            is_limited=entry.is_allow_list,
            is_new=shape.is_new,
            new_columns=shape.new_columns,
        )


def _hint(rule: Rule) -> str | None:
    if rule.paths:
        paths = ", ".join("/".join(path) for path in rule.paths)
        return f"The schema must list its column, and also: {paths}."
    outer, dot, _ = rule.column.partition(".")
    return NESTED.format(outer) if dot else None
