"""The proof that each key and rule of a plugin's maps has found what it is for.

A mapper passes on whatever no rule matches, so a rule that misses loads personal data in clear.
What matches nothing is refused, and so is a name that differs from another only in its spelling.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from meltano_dagster.errors import Location
from meltano_dagster.project.yaml.read import where_in
from meltano_dagster.singer.likeness import Twins, letters
from meltano_dagster.singer.stream_maps import DIRECTIVES, Rule, Shape, StreamMap, StreamMaps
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

IN_CLEAR = "As it stands, the data that it should change would be loaded unchanged."
NESTED = (
    "A rule cannot reach inside '{}'. Drop or overwrite all of it, or leave the property out with "
    "the extractor's `select`."
)


def note_matches(matches: Matches, maps: StreamMaps, shapes: Sequence[Shape]) -> None:
    """Add what each key and rule matches. A rule that only reads a column has no streams."""
    seen: dict[StreamMap, set[str]] = defaultdict(set)
    for shape in shapes:
        columns = {*shape.properties, *shape.removed}
        for entry in maps.matching(shape.name):
            # The loss of a stream that a glob happens to match, and nobody loads, means nothing.
            streams = [shape.origin] if shape.is_selected or not entry.is_glob else []
            note(matches, entry.key, KEY, streams)
            for column in entry.rules.keys() & columns:
                if all(map(shape.lists, entry.rules[column].paths)):
                    note(matches, entry.key, column, streams)
            seen[entry] |= columns
    for entry, columns in seen.items():
        for name, rule in entry.expressions.items():
            if rule.reads_all or not rule.reads.isdisjoint(columns):
                note(matches, entry.key, name, ())


def unmatched_keys(
    maps: StreamMaps, title: str, shapes: Sequence[Shape], evidence: Evidence
) -> Iterator[Unmatched]:
    """The keys that miss their streams. `shapes` are the selected ones, and `title` the maps'."""
    keyless = [shape for shape in shapes if maps.primary(shape.name).key != shape.name]
    unlisted = [shape for shape in keyless if shape.name not in evidence.listed]
    slips = list(_misspelt_keys(maps, title, unlisted, evidence))
    yield from slips
    explained = {entry for slip in slips for entry in slip.entries}
    strays = [e for e in maps.entries if evidence.is_stray(e.key) and e.key not in explained]
    if strays:
        yield _stray_keys(maps, title, strays, shapes, evidence)
    misspelt = {stream for slip in slips for stream in slip.streams}
    others = [shape for shape in unlisted if shape.origin not in misspelt]
    yield from _renamed_streams(maps, title, others, evidence)


def _misspelt_keys(
    maps: StreamMaps, title: str, shapes: Sequence[Shape], evidence: Evidence
) -> Iterator[Unmatched]:
    if not shapes:
        return
    idle = {e.source: e for e in maps.entries if not (e.is_empty or evidence.has_matched(e.key))}
    twins = Twins(idle)
    for shape in shapes:
        for entry in map(idle.__getitem__, twins.of(shape.name)):
            if _may_leak(maps, shape, _hidden_by([entry])):
                own = [entry.key] if evidence.is_stray(entry.key) else []
                yield Unmatched(
                    "misspelt-name",
                    f"the key '{entry.key}' of {title} matches no stream.",
                    holding([shape.origin]),
                    [f"Did you mean '{shape.name}'? {IN_CLEAR}"],
                    where(maps, entry.key),
                    [*own, shape.name],
                )


def _stray_keys(
    maps: StreamMaps,
    title: str,
    strays: Sequence[StreamMap],
    shapes: Sequence[Shape],
    evidence: Evidence,
) -> Unmatched:
    """They may be for any stream with no key of its own, or with a column that they would hide.

    A stream that arrives alone and has its own key must pass: the others may yet come.
    """
    hidden = _hidden_by(strays)
    at_risk = [shape for shape in shapes if _may_leak(maps, shape, hidden)]
    suspects = [shape for shape in at_risk if maps.primary(shape.name).key != shape.name]
    if evidence.is_whole:
        suspects += [shape for shape in at_risk if _exposes(maps, shape, hidden)]
        suspects = suspects or at_risk
    if all(entry.is_empty for entry in strays):
        suspects = []
    keys = [entry.key for entry in strays]
    what, match = subject("key", keys)
    remedies = hints([entry.source for entry in strays], [shape.name for shape in shapes])
    made = {e.name_for(s.name): e.key for s in shapes for e in maps.applied(s.name)}
    for key in filter(made.__contains__, keys):
        remedies = [
            f"'{key}' is a name that these maps only make. Put its rules under '{made[key]}'."
        ]
    when = "" if evidence.is_whole else " that has been sent so far"
    return Unmatched(
        "unmatched",
        f"{what} of {title} {match} no stream{when}.",
        holding(shape.origin for shape in suspects),
        remedies,
        where(maps, keys[0]),
        keys,
    )


def _renamed_streams(
    maps: StreamMaps, title: str, shapes: Sequence[Shape], evidence: Evidence
) -> Iterator[Unmatched]:
    """The keys that have lost a stream, while that or a new one passes under another name."""
    if not shapes:
        return
    lost: dict[StreamMap, set[str]] = {}
    for entry in maps.entries:
        now = evidence.now.get(entry.key, {}).get(KEY)
        gone = set(evidence.streams_before(entry.key)).difference(now or ())
        if entry.key in evidence.before and (gone or now is None) and not entry.is_empty:
            lost[entry] = gone
    last_for = {origin: entry for entry, gone in lost.items() for origin in gone}
    for shape in shapes:
        candidates = lost if shape.is_new else filter(None, [last_for.get(shape.origin)])
        key = next((e.key for e in candidates if _succeeds(maps, shape, e, evidence)), None)
        if key is not None:
            how = "is new" if shape.is_new else "is the name that it now comes under"
            yield Unmatched(
                "renamed",
                f"the key '{key}' of {title} has lost a stream, and '{shape.name}' {how}.",
                holding([shape.origin]),
                [f"Did you mean '{shape.name}'? {IN_CLEAR}"],
                where(maps, key),
                [shape.name],
            )


def _succeeds(maps: StreamMaps, shape: Shape, entry: StreamMap, evidence: Evidence) -> bool:
    """Whether a stream may be the one that a key has lost."""
    if entry in maps.matching(shape.name):
        return False
    hidden = _hidden_by([entry])
    if shape.is_new and evidence.has_matched(entry.key) and hidden:
        return _exposes(maps, shape, hidden)  # A glob's streams come and go.
    return _may_leak(maps, shape, hidden)


def _hidden_by(entries: Iterable[StreamMap]) -> set[str]:
    return {name for entry in entries for name, rule in entry.rules.items() if rule.hides}


def _exposes(maps: StreamMaps, shape: Shape, columns: set[str]) -> bool:
    own = columns & shape.properties.keys()
    return any(not entry.hides(column) for entry in maps.applied(shape.name) for column in own)


def _may_leak(maps: StreamMaps, shape: Shape, hidden: set[str]) -> bool:
    is_unlimited = any(not entry.is_allow_list for entry in maps.applied(shape.name))
    return is_unlimited or _exposes(maps, shape, hidden)


def unmatched_rules(
    maps: StreamMaps, title: str, shapes: Sequence[Shape], evidence: Evidence
) -> Iterator[Unmatched]:
    """The rules that miss their columns. Under an allow-list, that lets nothing through."""
    in_force: dict[StreamMap, list[Shape]] = defaultdict(list)
    for shape in shapes:
        for entry in maps.applied(shape.name):
            if entry.rules and not entry.is_allow_list:
                in_force[entry].append(shape)
    for entry, own in in_force.items():
        slips = list(_misspelt_rules(maps, title, entry, own, evidence))
        yield from slips
        explained = {each for slip in slips for each in slip.entries}
        yield from _stray_rules(maps, title, entry, own, evidence, explained)
        for shape in own:
            yield from _renamed_columns(maps, title, entry, shape, evidence)


def _unnamed(entry: StreamMap, shape: Shape, evidence: Evidence) -> list[str]:
    """The columns that pass unchanged, with no word of the user's about them."""
    passing = filter(entry.passes, shape.properties)
    return [column for column in passing if entry_for(shape.name, column) not in evidence.listed]


def _misspelt_rules(
    maps: StreamMaps, title: str, entry: StreamMap, shapes: Sequence[Shape], evidence: Evidence
) -> Iterator[Unmatched]:
    by_letters = {letters(name): rule for name, rule in entry.rules.items()}
    for shape in shapes:
        for column in _unnamed(entry, shape, evidence):
            rule = by_letters.get(letters(column))
            if rule is None or shape.has(rule.column) or rule.copies == column:
                continue
            is_stray = evidence.is_stray(entry.key, rule.column)
            own = [entry_for(entry.key, rule.column)] if is_stray else []
            yield Unmatched(
                "misspelt-name",
                f"the rule '{rule.column}' under '{entry.key}' of {title} matches no column.",
                holding([shape.origin]),
                [f"Did you mean '{column}'? {IN_CLEAR}"],
                where(maps, entry.key, rule.column),
                [*own, entry_for(shape.name, column)],
            )


def _stray_rules(
    maps: StreamMaps,
    title: str,
    entry: StreamMap,
    shapes: Sequence[Shape],
    evidence: Evidence,
    explained: set[str],
) -> Iterator[Unmatched]:
    others = {other for shape in shapes for other in maps.matching(shape.name)} - {entry}
    names = [
        name
        for name, rule in entry.rules.items()
        if evidence.is_stray(entry.key, name) and entry_for(entry.key, name) not in explained
        if not _needs_no_column(rule, others)
    ]
    if not names:
        return
    columns = {column: None for shape in shapes for column in _unnamed(entry, shape, evidence)}
    what, match = subject("rule", names)
    streams = "any stream" if entry.is_glob and evidence.is_whole else f"'{shapes[0].name}'"
    yield Unmatched(
        "unmatched",
        f"{what} under '{entry.key}' of {title} {match} no column of {streams}.",
        holding(shape.origin for shape in shapes),
        _rule_hints([entry.rules[name] for name in names], shapes[0], columns),
        where(maps, entry.key, names[0]),
        [entry_for(entry.key, name) for name in names],
    )


def _needs_no_column(rule: Rule, other_keys: Iterable[StreamMap]) -> bool:
    if not rule.drops:
        return rule.column.startswith("_") and not rule.paths
    # Taps add `_sdc_` columns as they send, and a null may waive another key's new column.
    is_waiver = any(rule.column in other.expressions for other in other_keys)
    return is_waiver or rule.column.startswith("_sdc_")


def _rule_hints(rules: Sequence[Rule], shape: Shape, columns: Mapping[str, None]) -> list[str]:
    first = rules[0]
    outer = first.column.partition(".")[0]
    if outer != first.column and outer in shape.properties:
        return [NESTED.format(outer)]
    if shape.has(first.column):
        missing = ("/".join(path) for path in first.paths if not shape.lists(path))
        return [f"The schema lists no '{path}'." for path in missing]
    return hints([rule.column for rule in rules], [*columns, *DIRECTIVES])


def _renamed_columns(
    maps: StreamMaps, title: str, entry: StreamMap, shape: Shape, evidence: Evidence
) -> Iterator[Unmatched]:
    """The rule that has lost the column which it hid, while a new one passes unchanged."""
    if not shape.new_columns:
        return
    new = [column for column in _unnamed(entry, shape, evidence) if column in shape.new_columns]
    for name, rule in entry.rules.items():
        hid_one = rule.hides and shape.origin in evidence.streams_before(entry.key, name)
        if not hid_one or all(map(shape.lists, [(name,), *rule.paths])):
            continue
        suspects = new
        if name in shape.new_columns and entry_for(shape.name, name) not in evidence.listed:
            suspects = [name, *new]  # It hid a property of this column, which has another now.
        if suspects:
            yield Unmatched(
                "renamed",
                f"the rule '{name}' under '{entry.key}' of {title} has lost its column in "
                f"'{shape.name}', where another is new.",
                holding([shape.origin]),
                [f"Did you mean '{suspects[0]}'? {IN_CLEAR}"],
                where(maps, entry.key, name),
                [entry_for(shape.name, column) for column in suspects],
            )
            return


def where(maps: StreamMaps, key: str, rule: str | None = None) -> Location | None:
    """The line of a key, or of one of its rules."""
    setting = maps.config.get("stream_maps") or {}
    definition = setting.get(key) if isinstance(setting, Mapping) else None
    line = where_in(definition, rule) if rule and definition else None
    return line or where_in(setting, key)
