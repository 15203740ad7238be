"""The proof that each key and rule of a `stream_maps` does its work on the streams that it gets.

The Singer SDK passes on whatever no rule matches, so a rule that misses loads personal data in
clear. The check takes streams one at a time, from a catalog or as a tap sends them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from meltano_dagster.singer.catalog import Json, properties_of
from meltano_dagster.singer.likeness import (
    SimilarNames,
    is_alike,
    is_part,
    is_synonym,
    is_typo,
    letters,
    words,
)
from meltano_dagster.singer.stream_maps import (
    DIRECTIVES,
    DROP,
    Globs,
    Rule,
    Shape,
    StreamMap,
    StreamMaps,
)

Matches = dict[str, dict[str, list[str]]]
"""By key and then by rule, the streams that it matched. The key itself is under `KEY`."""
KEY = ""

_IN_CLEAR = "As it stands, the data that it should change would be loaded unchanged."
_SURROGATE_KEYS = ("id", "key")


@dataclass(frozen=True)
class Fault:
    """Something that a key or one of its rules fails to do."""

    key: str
    rule: str | None
    what: str
    """It completes "The key ... " or "The rule ... "."""
    advice: str | None = None
    is_fatal: bool = True
    is_loss: bool = False
    """Whether it is only that what it matched has gone, with nothing new in its place."""


class MappingCheck:
    """The check of one plugin's `stream_maps`. `add` each stream, and then ask for the `verdict`.

    `before` is what matched in the last load. Maps that are `shared` between extractors may have
    rules for columns that this one lacks, and those that `may_idle` may match no stream at all.
    """

    def __init__(
        self,
        maps: StreamMaps,
        before: Matches | None = None,
        *,
        is_shared: bool = False,
        may_idle: bool = False,
    ) -> None:
        self.maps = maps
        self.is_sure = True
        """Whether the streams are known: a mapper of another kind may have altered them."""
        self._before = {
            key: {rule: set(streams) for rule, streams in rules.items()}
            for key, rules in (before or {}).items()
        }
        self._is_shared = is_shared
        self._may_idle = may_idle
        self._streams: dict[str, Shape] = {}
        self._matched: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._reached: set[str] = set()
        """The keys that are in force for a selected stream, and would let a column through."""
        self._open: set[str] = set()
        """The keys of streams that may have more columns than we know of."""
        self._new_streams: list[Shape] = []
        self._doubts: dict[tuple[str, str], Fault] = {}
        """By key and rule, faults that hold unless it turns out to match some other stream."""
        self._resembling: dict[tuple[StreamMap, str], list[Rule]] = {}

    @property
    def matches(self) -> Matches:
        """What each key and rule has matched.

        A glob's unselected streams are left out, so that nobody is asked to accept their loss.
        """
        unselected = {name for name, shape in self._streams.items() if not shape.is_selected}
        ignored = {entry.key: unselected for entry in self.maps.entries if entry.is_glob}
        return {
            key: {rule: sorted(names - ignored.get(key, set())) for rule, names in rules.items()}
            for key, rules in self._matched.items()
        }

    @property
    def hides_something(self) -> bool:
        """Whether the maps keep back a stream, rows or a column of the streams so far."""
        return self.maps.default.drops_stream or any(
            entry.drops_stream
            or entry.drops_other_columns
            or entry.filters
            or any(
                rule.needs_its_column or (rule.hides and self._has_matched(entry.key, name))
                for name, rule in entry.rules.items()
            )
            for entry in self.maps.entries
            if self._has_matched(entry.key)
        )

    def named(self, shape: Shape) -> Shape:
        """The stream under whichever of its two names the maps go by."""
        other = shape.other_name
        if other and not shape.is_sent and self._only_for(other, shape.name):
            return replace(shape, name=other, other_name=shape.name)
        return shape

    def add(self, shape: Shape) -> list[Fault]:
        """The faults that this stream shows, whatever others may follow."""
        name, maps = shape.name, self.maps
        self._streams[name] = shape
        for each in filter(None, (name, None if shape.is_sent else shape.other_name)):
            for entry in maps.matching(each):
                self._matched[entry.key][KEY].add(name)
                columns = filter(entry.rules.__contains__, (*shape.properties, *shape.removed))
                for column in columns:
                    self._matched[entry.key][column].add(name)
        self._doubt_keys(shape)
        faults = [*self._misnamed(shape), *self._cancelled(shape), *self._bypassed(shape)]
        for entry in maps.applied(name):
            if maps.default.drops_stream:
                faults += self._idle_else(entry, shape)
            if entry.rules:
                faults += self._renamed_columns(entry, shape)
                faults += self._missed_columns(entry, shape)
        # What is not selected cannot leak, and the run that selects it will be stopped.
        return faults if shape.is_selected else [replace(f, is_fatal=False) for f in faults]

    def near_misses(self) -> list[Fault]:
        """The keys that match nothing so far, and are much like a stream that they would change."""
        doubts = self._doubts.items()
        return [f for (key, rule), f in doubts if rule == KEY and not self._has_matched(key)]

    def missed_columns(self, stream: str) -> list[Fault]:
        """The verdict on the rules under a stream's own key, which no other stream can change."""
        entry = self.maps.primary(stream)
        if entry.key != stream:
            return []
        doubts = (
            self._doubts.get((stream, r)) for r in entry.rules if not self._has_matched(stream, r)
        )
        return [*filter(None, doubts), *self._idle_rules(entry)]

    def lost_columns(self) -> Iterator[Fault]:
        """The rules that match nothing, although each stream that they last matched has come."""
        for fault in self._lost():
            if fault.rule and self._before[fault.key][fault.rule] <= self._streams.keys():
                yield fault

    def verdict(self) -> list[Fault]:
        """The faults that hold if no other stream follows. A key has one at most, as has a rule."""
        open_doubts = [f for token, f in self._doubts.items() if not self._has_matched(*token)]
        found: dict[tuple[str, str | None], Fault] = {}
        for fault in (*open_doubts, *self._lost(), *self._idle()):
            earlier = found.get((fault.key, fault.rule))
            if earlier is None or _weight(fault) > _weight(earlier):
                found[fault.key, fault.rule] = fault
        return list(found.values())

    def _has_matched(self, key: str, rule: str = KEY) -> bool:
        return rule in self._matched.get(key, ())

    def _only_for(self, one: str, other: str) -> list[StreamMap]:
        others = self.maps.matching(other)
        return [e for e in self.maps.matching(one) if not e.is_copy and e not in others]

    # Keys that miss their stream.

    @cached_property
    def _similar_keys(self) -> SimilarNames[StreamMap]:
        return SimilarNames((entry.source, entry) for entry in self.maps.entries)

    @cached_property
    def _caseless_keys(self) -> Globs:
        return Globs([entry.source.lower() for entry in self.maps.entries])

    @cached_property
    def _hiders(self) -> Mapping[str, StreamMap]:
        """For each column that some rule hides, the key of one such rule."""
        return {c: entry for entry in self.maps.entries for c in entry.rules if entry.hides(c)}

    @cached_property
    def _lists_streams(self) -> bool:
        return any(not (e.key == "*" or e.is_copy or e.drops_stream) for e in self.maps.entries)

    def _doubt_keys(self, shape: Shape) -> None:
        name, primary = shape.name, self.maps.primary(shape.name)
        for entry in self.maps.applied(name):
            if (output := entry.name_for(name)) and output != name:
                self._doubt_keys_for_output(shape, entry, output)
        if primary.key == name:
            return
        if shape.is_new and shape.is_selected:
            self._new_streams.append(shape)
        similar = [self.maps.entries[n] for n in self._caseless_keys.matching(name.lower())]
        for each in filter(None, (name, shape.other_name)):
            similar += self._similar_keys.like(each)
        related = self._similar_keys.overlapping(name)
        if shape.is_unlisted:
            related += filter(None, map(self._hiders.get, shape.properties))
        for entry in dict.fromkeys([*similar, *related]):
            if self._has_matched(entry.key):
                continue
            if primary.drops_stream and not entry.drops_stream and entry in similar:
                advice = f"As it stands, it is dropped. If that is right, add `{name}: __NULL__`."
            elif not _covers(primary, entry) and (
                entry in similar or _exposed(entry, primary, shape)
            ):
                advice = f"{_IN_CLEAR} If that is right, add `{name}: {{}}`."
            else:
                continue
            advice = f"Did you mean '{name}'? {advice}"
            self._doubt(Fault(entry.key, None, "matches no stream", advice, shape.is_selected))

    def _doubt_keys_for_output(self, shape: Shape, maker: StreamMap, output: str) -> None:
        for entry in self.maps.matching(output):
            if entry is not maker and not _covers(maker, entry):
                what = f"matches no stream, since '{output}' is a name that these maps only make"
                advice = f"Move its rules to the key '{maker.key}'. {_IN_CLEAR}"
                self._doubt(Fault(entry.key, None, what, advice, is_fatal=shape.is_selected))

    def _doubt(self, fault: Fault) -> None:
        token = (fault.key, fault.rule or KEY)
        if token not in self._doubts or _weight(fault) > _weight(self._doubts[token]):
            self._doubts[token] = fault

    def _misnamed(self, shape: Shape) -> Iterator[Fault]:
        name, primary = shape.name, self.maps.primary(shape.name)
        for entry in self._only_for(shape.other_name, name) if shape.other_name else ():
            if shape.is_sent and primary.key != name and not _covers(primary, entry):
                what = f"does not match the stream that the extractor sends as '{name}'"
                yield Fault(entry.key, None, what, f"Did you mean '{name}'? {_IN_CLEAR}")

    def _idle(self) -> Iterator[Fault]:
        is_useless = not self._matched and self.is_sure and bool(self._streams)
        for entry in self.maps.entries:
            if self._has_matched(entry.key):
                yield from self._idle_rules(entry)
            elif is_useless and not self._may_idle:
                names = ", ".join(list(self._streams)[:10])
                advice = f"Name one of its streams ({names}), or run it without these maps."
                yield Fault(entry.key, None, "matches no stream", f"{advice} {_IN_CLEAR}")
            elif not self._may_idle:
                yield Fault(entry.key, None, "matches no stream", is_fatal=False)

    # Rules that another key undoes.

    def _cancelled(self, shape: Shape) -> Iterator[Fault]:
        winner = self.maps.primary(shape.name)
        for loser in self.maps.matching(shape.name):
            if loser is winner or loser.is_copy or winner.drops_stream:
                continue
            what = (
                f"has no effect on '{shape.name}', since the later key '{winner.key}' replaces it"
            )
            repeat = f"Only the last key that matches a stream counts. Under '{winner.key}', repeat"
            if loser.drops_stream:
                if not _is_exception(winner, loser):
                    yield Fault(loser.key, None, what, f"Put it after that key. {_IN_CLEAR}")
            elif exposed := _exposed(loser, winner, shape):
                column = exposed[0]
                rule = column if column in loser.rules else "__else__"
                advice = (
                    f"{repeat} the rule, or add {_keeping(column)} to load that column as it is."
                )
                yield Fault(loser.key, rule, what, advice)
            else:
                for rule in self._forgone(loser, winner, shape):
                    fault = Fault(loser.key, rule, what, f"{repeat} it, or {_waiver(rule, shape)}.")
                    if rule in loser.rules:  # It may be there to overwrite a column of others.
                        self._doubt(replace(fault, is_fatal=shape.is_selected))
                    else:
                        yield fault

    def _forgone(self, loser: StreamMap, winner: StreamMap, shape: Shape) -> Iterator[str]:
        """What a key would have done to a stream, besides hiding its columns."""
        if loser.filters and "__filter__" not in winner.directives:
            condition = Rule("__filter__", loser.directives["__filter__"])
            if shape.is_open or condition.reads <= shape.properties.keys():
                yield "__filter__"
        if winner.key == shape.name and not (winner.rules or winner.directives):
            return  # `name: {}` says to leave the stream alone.
        for directive in ("__alias__", "__key_properties__"):
            if directive in loser.directives and directive not in winner.directives:
                yield directive
        for name, rule in loser.expressions.items():
            is_possible = rule.reads <= shape.properties.keys() and name not in shape.properties
            if is_possible and winner.passes(name):
                yield name

    def _bypassed(self, shape: Shape) -> Iterator[Fault]:
        """The faults of copies, which are made from a stream as it came, before any key's rules."""
        name, primary = shape.name, self.maps.primary(shape.name)
        hiders = [primary]
        if primary.drops_stream:  # Its copies stand for it, and a glob's rules were for them too.
            hiders = [e for e in self.maps.matching(name) if not (e.is_copy or e.drops_stream)]
        for copy in (entry for entry in self.maps.matching(name) if entry.is_copy):
            if not primary.drops_stream and copy.name_for(name) == primary.name_for(name):
                what = f"adds a copy of '{name}' under the name that the original keeps too"
                yield Fault(copy.key, None, what, f"Remove its `__source__`. {_IN_CLEAR}")
                continue
            for hider in hiders:
                for column in _exposed(hider, copy, shape)[:1]:
                    what = f"copies '{column}' unchanged, though the key '{hider.key}' hides it"
                    advice = f"Repeat that rule under it, or add {_keeping(column)} to copy it."
                    yield Fault(copy.key, None, what, advice)

    def _idle_else(self, entry: StreamMap, shape: Shape) -> Iterator[Fault]:
        """The faults of an `__else__` beside the keys, which drops only unmatched streams."""
        named = [c for c, rule in entry.rules.items() if not (rule.hides or c in self._hiders)]
        is_allow_list = len(named) > 1 or len(named) == len(entry.rules) == 1
        if is_allow_list and (column := next(filter(entry.passes, shape.properties), None)):
            what = f"lists columns as an allow-list does, but lets '{column}' through too"
            advice = (
                "The `__else__` beside the keys drops streams only. Add `__else__: __NULL__` "
                f"under the key. If all are to pass, remove the rules such as '{named[0]}'."
            )
            yield Fault(entry.key, None, what, advice)
        elif entry.key == "*" and len(self.maps.matching(shape.name)) == 1 and self._lists_streams:
            what = f"has no effect, since the key '*' matches every stream, such as '{shape.name}'"
            advice = "Remove it, or repeat the rules of '*' under each stream that is to pass."
            yield Fault("__else__", None, what, advice)

    # Rules that miss their column.

    def _renamed_columns(self, entry: StreamMap, shape: Shape) -> Iterator[Fault]:
        """The rules that have lost their column here, while a new one passes unchanged."""
        if not (new := sorted(c for c in shape.new_columns if c in shape.properties)):
            return
        suspect = next(filter(entry.passes, new), None)
        for name, streams in self._before.get(entry.key, {}).items() if suspect else ():
            is_lost = name not in shape.properties and name not in shape.removed
            if is_lost and name in entry.rules and entry.hides(name) and shape.name in streams:
                what = f"matched a column of '{shape.name}' in the last load, and matches none now"
                yield Fault(entry.key, name, what, _meant(entry, name, shape, str(suspect)))

    def _missed_columns(self, entry: StreamMap, shape: Shape) -> Iterator[Fault]:
        if entry.drops_other_columns:
            return  # Only what it names gets through.
        if shape.is_selected:
            self._reached.add(entry.key)
        what = f"matches no column of '{shape.name}'"
        for column in filter(entry.passes, shape.properties):
            for rule in self._rules_like(entry, column):
                if rule.column in shape.properties or rule.column in shape.removed:
                    continue
                if _is_inside(rule.column, column):
                    yield Fault(entry.key, rule.column, what, _nested(column))
                    continue
                advice = _meant(entry, rule.column, shape, column)
                fault = Fault(entry.key, rule.column, what, advice)
                is_near = is_alike(rule.column, column) or _is_inside(column, rule.column)
                if letters(rule.column) == letters(column):
                    yield fault
                elif is_near or not (shape.is_open and rule.needs_its_column):
                    self._doubt(replace(fault, is_fatal=shape.is_selected))
            for rule in _rules_for_inside(entry, shape.properties[column]):
                if rule.column not in shape.removed:
                    fault = Fault(entry.key, rule.column, what, _nested(column), shape.is_selected)
                    self._doubt(fault)
        if shape.is_open or not self.is_sure:
            self._open.add(entry.key)

    def _rules_like(self, entry: StreamMap, column: str) -> list[Rule]:
        """The rules that seem meant for a column. Thousands of streams may share its name."""
        if (entry, column) not in self._resembling:
            rules = [rule for rule in entry.rules.values() if _is_meant_for(rule, column)]
            self._resembling[entry, column] = rules
        return self._resembling[entry, column]

    def _idle_rules(self, entry: StreamMap) -> Iterator[Fault]:
        """The faults of a key's rules that match no column.

        A column may be called `__index_level_0__`, so only such a rule is taken for a directive.
        """
        is_fatal = entry.key in self._reached and not (self._is_shared and entry.is_glob)
        what = f"matches no column of {'any stream' if entry.is_glob else repr(entry.source)}"
        advice = f"Give it the name of the column that it should hide, or remove it. {_IN_CLEAR}"
        idle = [
            rule for name, rule in entry.rules.items() if not self._has_matched(entry.key, name)
        ]
        yield from (
            _unknown_directive(entry.key, r.column) for r in filter(_is_like_a_directive, idle)
        )
        # Taps add `_sdc_` columns as they send, and a null may waive another key's new column.
        hiding = [r.column for r in idle if r.needs_its_column and not r.column.startswith("_sdc_")]
        if hiding and entry.key not in self._open:
            keys = {e for name in self._matched[entry.key][KEY] for e in self.maps.matching(name)}
            made = {name for other in keys - {entry} for name in other.expressions}
            for name in hiding:
                if name not in made and not _is_like_a_directive(entry.rules[name]):
                    yield Fault(entry.key, name, what, advice, is_fatal)

    # What matched in the last load.

    def _lost(self) -> Iterator[Fault]:
        what = "matched a {} in the last load, and matches none now"
        for entry in self.maps.entries:
            before = self._before.get(entry.key, {})
            gone = sorted(name for name in before.get(KEY, ()) if name not in self._streams)
            if gone and (suspect := self._successor(entry)):
                yield Fault(
                    entry.key,
                    None,
                    f"matched '{gone[0]}' in the last load. That has gone, and '{suspect}' is new",
                    f"If the stream was renamed, have the key match '{suspect}'. {_IN_CLEAR} "
                    f"If it is another stream, add `{suspect}: {{}}`.",
                )
            elif gone and not self._has_matched(entry.key):
                yield Fault(entry.key, None, what.format("stream"), is_loss=True)
            elif self._has_matched(entry.key):
                for name in before:
                    if name in entry.rules and not self._has_matched(entry.key, name):
                        yield Fault(entry.key, name, what.format("column"), is_loss=True)

    def _successor(self, entry: StreamMap) -> str | None:
        """A new stream that gets by without what the key would have done to it."""
        for shape in self._new_streams:
            primary = self.maps.primary(shape.name)
            if entry in self.maps.matching(shape.name) or _covers(primary, entry):
                continue
            if not self._has_matched(entry.key) or _exposed(entry, primary, shape):
                return shape.name
        return None


def malformed(maps: StreamMaps) -> Iterator[Fault]:
    """The faults that show without any stream. The SDK ignores some, and fails late on others."""
    setting = maps.config.get("stream_maps")
    for key, definition in setting.items() if isinstance(setting, Mapping) else ():
        if key == "__else__":
            if definition not in DROP:
                yield Fault(key, None, "must be null", "Write `__else__: __NULL__`, or remove it.")
        elif str(key).startswith("__") or (letters(str(key)) == "else" and definition in DROP):
            advice = "The only one that stands beside the streams is `__else__`."
            yield Fault(str(key), None, "is not a directive that the SDK knows there", advice)
        elif not isinstance(definition, Mapping) and definition not in DROP:
            advice = "Give it a rule for each column, or `__NULL__` to drop the stream."
            yield Fault(str(key), None, "has no rules", advice)
    for entry in maps.entries:
        yield from _malformed_rules(entry)


def _malformed_rules(entry: StreamMap) -> Iterator[Fault]:
    if entry.directives.get("__else__") not in DROP:
        yield Fault(entry.key, "__else__", "must be null", "Write `__else__: __NULL__`.")
    if entry.is_copy and "__alias__" in entry.directives:
        advice = "Remove it: the key is the name of the copy."
        yield Fault(entry.key, "__alias__", "has no effect beside `__source__`", advice)
    for name, rule in entry.rules.items():
        if name.startswith("__") and any(is_typo(name, known) for known in DIRECTIVES):
            yield _unknown_directive(entry.key, name)
        elif isinstance(rule.expression, Mapping):
            advice = (
                f"{_nested(name)} In a plugin's own config a dot nests too, so a stream with a dot "
                "in its name needs a mapper, or a `?` in the dot's place."
            )
            yield Fault(entry.key, name, "holds rules of its own", advice)
        elif not (rule.drops or isinstance(rule.expression, str)):
            yield Fault(entry.key, name, "is not an expression", "Put its value in quotes.")


def _weight(fault: Fault) -> tuple[bool, bool]:
    return fault.is_fatal, fault.is_fatal and not fault.is_loss


def _covers(winner: StreamMap, entry: StreamMap) -> bool:
    """Whether one entry does all that another would, to any stream."""
    if winner.drops_stream:
        return True
    if entry.drops_stream or (entry.drops_other_columns and not winner.drops_other_columns):
        return False
    is_done = winner.drops_other_columns or entry.rules.keys() <= winner.rules.keys()
    return is_done and entry.directives.keys() - {"__else__"} <= winner.directives.keys()


def _exposed(hider: StreamMap, other: StreamMap, shape: Shape) -> list[str]:
    """The columns that one entry would hide, and that another lets through without naming them."""
    columns: Iterable[str] = shape.properties
    if shape.is_open:
        columns = {**shape.properties, **{c: {} for c, r in hider.rules.items() if r.drops}}
    return [column for column in columns if hider.hides(column) and other.passes(column)]


def _is_exception(winner: StreamMap, loser: StreamMap) -> bool:
    """Whether a narrower key is meant to win, as `users` is over a `'*': __NULL__` before it."""
    return loser.is_glob and (not winner.is_glob or bool(Globs([loser.key]).matching(winner.key)))


def _is_meant_for(rule: Rule, column: str) -> bool:
    """Whether a rule, if it matches no column, was probably written for this one."""
    name = rule.column
    if _is_like_a_directive(rule) or rule.copies == column:
        return False
    is_constant_path = name.startswith(f"{column}.") and not rule.reads
    if _is_inside(name, column) and (_masks(rule) or is_constant_path):
        return True
    if rule.blanks and letters(column) not in _SURROGATE_KEYS and is_part(column, name):
        return True
    if rule.needs_its_column or rule.blanks:
        return is_part(name, column) or is_alike(name, column)
    if rule.disguises and rule.reads <= {column}:
        return is_alike(name, column) or (is_part(name, column) and name not in _SURROGATE_KEYS)
    if name.lstrip("_") == column:  # `_type` or `_id` stands beside the source's own on purpose.
        return False
    is_shortened = column in rule.reads and len(words(name)) <= len(words(column))
    return is_synonym(name, column) if is_shortened else is_typo(name, column)


def _masks(rule: Rule) -> bool:
    return rule.drops or rule.blanks or rule.disguises


def _rules_for_inside(entry: StreamMap, schema: Json) -> Iterator[Rule]:
    """The rules that mask, and that have the name of one of an object's properties."""
    rules = (entry.rules.get(name) for name, _ in properties_of(schema))
    return (r for r in rules if r and _masks(r) and r.column not in _SURROGATE_KEYS)


def _is_inside(name: str, column: str) -> bool:
    return name.startswith((f"{column}.", f"{column}__", f"{column}[", f"{column}/"))


def _is_like_a_directive(rule: Rule) -> bool:
    name = rule.column
    if name.startswith("__") and name.endswith("__"):
        return True
    is_marked = name.strip("_ ") != name or (rule.drops and letters(name) == "else")
    is_near = any(letters(name) == letters(known) for known in DIRECTIVES)
    # `_source` is a usual name for a column that says where a row came from.
    is_label = letters(name) in ("source", "alias") and not (rule.copies or name.endswith("_"))
    return is_marked and is_near and not is_label


def _unknown_directive(key: str, name: str) -> Fault:
    meant = next((known for known in DIRECTIVES if is_alike(name, known)), None)
    advice = f"Did you mean '{meant}'?" if meant else f"Choose from: {', '.join(DIRECTIVES)}."
    return Fault(key, name, "is not a directive that the SDK knows", f"{advice} {_IN_CLEAR}")


def _keeping(column: str) -> str:
    is_plain = Rule(column, column).copies == column
    return f"`{column}: {column if is_plain else 'self'}`"


def _meant(entry: StreamMap, rule: str, shape: Shape, column: str) -> str:
    if entry.is_glob:
        otherwise = f"give '{shape.name}' a key of its own after '{entry.key}'"
    else:
        is_useless = entry.rules[rule].needs_its_column and not shape.is_open
        otherwise = "remove the rule" if is_useless else f"add {_keeping(column)}"
    return f"Did you mean '{column}'? {_IN_CLEAR} If that column is to pass as it is, {otherwise}."


def _nested(column: str) -> str:
    return (
        f"A rule cannot reach inside '{column}'. Drop or overwrite all of it, or leave the "
        "property out with the extractor's `select`."
    )


def _waiver(rule: str, shape: Shape) -> str:
    values = {"__alias__": shape.name, "__filter__": "null"}
    if rule == "__key_properties__":
        return "give it the stream's own key"
    return f"add `{rule}: {values.get(rule, '__NULL__')}` to do without it"
