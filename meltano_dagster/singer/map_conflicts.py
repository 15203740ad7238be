"""Maps that the Singer SDK reads otherwise than they seem: bad directives, and undone rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.likeness import letters, nearest
from meltano_dagster.singer.mapping_check import NESTED, MapMasks
from meltano_dagster.singer.stream_maps import (
    DIRECTIVES,
    DROP,
    Globs,
    Rule,
    Shape,
    StreamMap,
    StreamMaps,
)
from meltano_dagster.singer.unmatched import IN_CLEAR, Evidence, entry_for

_DIRECTIVE_BY_LETTERS = {letters(name.strip("_")): name for name in DIRECTIVES}
# These are usual names for a column that says where a row came from.
_LABELS = ("_source", "_alias")
_MUST_BE_NULL = ("must be null", "Write `__else__: __NULL__`, or remove it.")

_Words = tuple[str, str | None, str, str]
"""A key, perhaps one of its rules, what is wrong with that, and the remedy."""


def malformed(masks: MapMasks) -> Iterator[Refusal]:
    """The faults that show without any stream. The SDK ignores some, and fails late on others."""
    setting = masks.maps.config.get("stream_maps")
    if not isinstance(setting, Mapping):
        return
    written = {str(key): definition for key, definition in setting.items()}
    faults = [
        each for entry in masks.maps.entries for each in _malformed(entry, written[entry.key])
    ]
    if setting.get("__else__") not in DROP:
        faults.append(("__else__", None, *_MUST_BE_NULL))
    yield from (_refusal("malformed-map", masks, fault, {}) for fault in faults)


def _refusal(code: str, masks: MapMasks, words: _Words, streams: Mapping[str, str]) -> Refusal:
    key, rule, what, remedy = words
    reason = f"{masks.subject(key, rule)} {what}."
    return Refusal(code, reason, streams, [remedy], masks.where(key, rule))


def _malformed(entry: StreamMap, definition: object) -> Iterator[_Words]:
    key = entry.key
    if key.startswith("__") or _directive_meant_by(key):
        remedy = "The only one that stands beside the streams is `__else__`."
        yield key, None, "is not a directive that the SDK knows there", remedy
    elif not (entry.drops_stream or isinstance(definition, Mapping)):
        remedy = "Give it a rule for each column, or `__NULL__` to drop the stream."
        yield key, None, "has no rules", remedy
    if entry.directives.get("__else__") not in DROP:
        yield key, "__else__", *_MUST_BE_NULL
    if entry.is_copy and "__alias__" in entry.directives:
        remedy = "Remove it: the key is the name of the copy."
        yield key, "__alias__", "has no effect beside `__source__`", remedy
    for name, rule in entry.rules.items():
        if _directive_meant_by(name):
            yield key, name, *_unknown_directive(name)
        elif isinstance(rule.expression, Mapping):
            remedy = (
                f"{NESTED.format(name)} In a plugin's own config a dot nests too, so a stream "
                "with a dot in its name needs a mapper, or a `?` in the dot's place."
            )
            yield key, name, "holds rules of its own", remedy
        elif not (rule.drops or isinstance(rule.expression, str)):
            yield key, name, "is not an expression", "Put its value in quotes."


def _directive_meant_by(name: str) -> str | None:
    """The directive that a name is, but for its case and the number of its underscores."""
    bare = name.strip("_")
    return None if name in (bare, *_LABELS) else _DIRECTIVE_BY_LETTERS.get(letters(bare))


def _unknown_directive(name: str) -> tuple[str, str]:
    meant = _directive_meant_by(name) or nearest(name, DIRECTIVES)
    hint = f"Did you mean '{meant}'?" if meant else f"Choose from: {', '.join(DIRECTIVES)}."
    return "is not a directive that the SDK knows", f"{hint} {IN_CLEAR}"


def conflicts(masks: MapMasks, shapes: Sequence[Shape]) -> Iterator[Refusal]:
    """The keys and rules that do not do to these streams what they say."""
    maps, evidence = masks.maps, masks.evidence
    for shape in shapes:
        applied = maps.applied(shape.name)
        faults = {
            "malformed-map": [f for entry in applied for f in _unknown_directives(entry, evidence)],
            "misplaced-else": [f for entry in applied for f in _idle_else(maps, entry, shape)],
            "cancelled-key": list(_cancelled(maps, shape, evidence)),
            "bypassed-rule": list(_bypassed(maps, shape)),
        }
        for code, found in faults.items():
            yield from (_refusal(code, masks, each, {shape.origin: ""}) for each in found)


def _unknown_directives(entry: StreamMap, evidence: Evidence) -> Iterator[_Words]:
    """The rules that are named as directives are. A column may be `__index_level_0__`, though."""
    for name in entry.rules:
        if name.startswith("__") and name.endswith("__") and not _is_column(entry, name, evidence):
            yield entry.key, name, *_unknown_directive(name)


def _is_column(entry: StreamMap, rule: str, evidence: Evidence) -> bool:
    """Whether a rule has ever had the name of a column."""
    id_ = entry_for(entry.key, rule)
    return bool(evidence.now.get(id_) or evidence.before.get(id_))


def _cancelled(maps: StreamMaps, shape: Shape, evidence: Evidence) -> Iterator[_Words]:
    winner = maps.primary(shape.name)
    what = f"has no effect, since the later key '{winner.key}' replaces it"
    repeat = f"Only the last key that matches a stream counts. Under '{winner.key}', repeat it, or"
    for loser in maps.matching(shape.name):
        if loser is winner or loser.is_copy or winner.drops_stream:
            continue
        if loser.drops_stream:
            if not _is_exception(winner, loser):
                yield loser.key, None, what, f"Put it after that key. {IN_CLEAR}"
        elif column := _exposed(loser, winner, shape):
            rule = column if column in loser.rules else "__else__"
            yield loser.key, rule, what, f"{repeat} add {_keeping(column)} to load it as it is."
        elif forgone := next(_forgone(loser, winner, shape, evidence), None):
            rule, waiver = forgone
            yield loser.key, rule, what, f"{repeat} add `{rule}: {waiver}` to do without it."


def _forgone(
    loser: StreamMap, winner: StreamMap, shape: Shape, evidence: Evidence
) -> Iterator[tuple[str, str]]:
    """What else a key would have done to a stream, each with the value that waives it."""
    if loser.filters and "__filter__" not in winner.directives:
        condition = Rule("__filter__", loser.directives["__filter__"])
        if shape.is_open or condition.needs <= shape.properties.keys():
            yield "__filter__", "null"
    if winner.key == shape.name and winner.is_empty:
        return  # `name: {}` says to leave the stream alone.
    for directive, waiver in (("__alias__", shape.name), ("__key_properties__", "[ITS_OWN_KEY]")):
        if directive in loser.directives and directive not in winner.directives:
            yield directive, waiver
    for name, rule in loser.expressions.items():
        is_possible = rule.needs <= shape.properties.keys() and name not in shape.properties
        if is_possible and winner.passes(name) and not _is_column(loser, name, evidence):
            yield name, "__NULL__"


def _bypassed(maps: StreamMaps, shape: Shape) -> Iterator[_Words]:
    """The faults of copies, which are made from a stream as it came, before any key's rules."""
    name, primary = shape.name, maps.primary(shape.name)
    hiders = [primary]
    if primary.drops_stream:  # Its copies stand for it, and a glob's rules were for them too.
        hiders = [e for e in maps.matching(name) if not (e.is_copy or e.drops_stream)]
    for copy in (entry for entry in maps.matching(name) if entry.is_copy):
        if not primary.drops_stream and copy.name_for(name) == maps.outputs(name)[0]:
            what = f"adds a copy of '{name}' under the name that the original keeps too"
            yield copy.key, None, what, f"Remove its `__source__`. {IN_CLEAR}"
            continue
        for hider in hiders:
            if column := _exposed(hider, copy, shape):
                what = f"copies '{column}' unchanged, though the key '{hider.key}' hides it"
                remedy = f"Repeat that rule under it, or add {_keeping(column)} to copy it."
                yield copy.key, None, what, remedy


def _idle_else(maps: StreamMaps, entry: StreamMap, shape: Shape) -> Iterator[_Words]:
    """The faults of an `__else__` beside the keys, which drops only unmatched streams."""
    if not maps.default.drops_stream:
        return
    passing = next(filter(entry.passes, shape.properties), None)
    kept = [name for name, rule in entry.rules.items() if not rule.hides] if passing else []
    idle = [name for name in kept if not any(e.hides(name) for e in maps.matching(shape.name))]
    if idle:
        what = f"lists columns as an allow-list does, but lets '{passing}' through too"
        remedy = (
            "The `__else__` beside the keys drops streams only. Add `__else__: __NULL__` under "
            f"the key. If all are to pass, remove the rules such as '{idle[0]}'."
        )
        yield entry.key, None, what, remedy
    elif entry.key == "*" and len(maps.matching(shape.name)) == 1:
        others = (each for each in maps.entries if each is not entry)
        if any(not (each.is_copy or each.drops_stream) for each in others):
            what = "has no effect, since the key '*' matches every stream"
            remedy = "Remove it, or repeat the rules of '*' under each stream that is to pass."
            yield "__else__", None, what, remedy


def _exposed(hider: StreamMap, other: StreamMap, shape: Shape) -> str | None:
    """A column that one entry would hide, and that another lets through without naming it."""
    columns: Iterable[str] = shape.properties
    if shape.is_open:
        columns = [*columns, *(name for name, rule in hider.rules.items() if rule.drops)]
    return next((c for c in columns if hider.hides(c) and other.passes(c)), None)


def _is_exception(winner: StreamMap, loser: StreamMap) -> bool:
    """Whether a narrower key is meant to win, as `users` is over a `'*': __NULL__` before it."""
    return loser.is_glob and (not winner.is_glob or bool(Globs([loser.key]).matching(winner.key)))


def _keeping(column: str) -> str:
    is_plain = Rule(column, column).copies == column
    return f"`{column}: {column if is_plain else 'self'}`"
