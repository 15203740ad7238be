"""The one comparison of records with their rows, for a receipt, a load's check and `verify`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter

from .database import Columns
from .keys import CannotLookError, Key, Lookup, Speller
from .loaders import Json, Output
from .rows import Table
from .values import DIFFERENT, EQUAL, UNKNOWN, Judge, Recency, judge_of

# A plugin writes its own values into these, which are other ones in each run.
_METADATA = re.compile("_(sdc|airbyte)_.*")

Judges = Mapping[str, Judge]
"""By the name of a property. A row has the columns of the key, and then those of its judges."""


class RowComparison:
    """One pass of records against their rows, with their keys spelt in one time zone."""

    def __init__(self, speller: Speller, judges: Judges) -> None:
        self.speller, self._judges = speller, judges
        self.missing = 0
        self.different = 0
        self.altered: dict[str, set[str]] = defaultdict(set)
        self.unreadable: dict[str, str] = {}
        """Why each of these properties was not compared in every row."""

    def compare(
        self, keys: Sequence[Key], records: Sequence[Json], lookup: Lookup
    ) -> dict[int, list[str]]:
        """The different columns of each wrong record, by its place. One with no row has none."""
        found = self.speller.find(keys, lookup)
        wrong = self._differences(records, found)
        self.different += len(wrong)
        if len(found) < len(keys):
            self.missing += len(keys) - len(found)
            wrong |= {place: [] for place in range(len(keys)) if place not in found}
        return wrong

    def _differences(
        self, records: Sequence[Json], found: Mapping[int, Sequence[Key]]
    ) -> dict[int, list[str]]:
        places = [place for place, rows in found.items() for _ in rows]
        rows = [row for its in found.values() for row in its]
        paired = [records[place] for place in places]
        different = defaultdict(list)
        # Column by column, so that the values which are plainly equal cost no Python.
        for number, (name, judge) in enumerate(self._judges.items(), -len(self._judges)):
            sent = [record.get(name) for record in paired]
            stored = list(map(itemgetter(number), rows))
            for pair in judge.suspects(sent, stored):
                verdict = judge.verdict(sent[pair], stored[pair])
                if verdict == DIFFERENT:
                    different[pair].append(name)
                elif verdict == UNKNOWN:
                    self.unreadable[name] = f"some values cannot be read as {judge.column.type}"
                elif verdict != EQUAL:
                    self.altered[name].add(verdict)
        # A loader that appends has a row for each version, and one of them must be right.
        wrong_rows = Counter(places[pair] for pair in different)
        return {
            places[pair]: names
            for pair, names in different.items()
            if wrong_rows[places[pair]] == len(found[places[pair]])
        }


def in_the_best_zone(
    table: Table, key: Columns, judges: Judges, run: Callable[[RowComparison], object]
) -> RowComparison:
    """Run a comparison in each time zone, and give the one that leaves the fewest records wrong.

    One zone holds for all keys. Else a lost 10:00+02:00 would pass for the row of 08:00. And
    values count too, since in an hourly series another zone finds a row for almost any key.
    """
    database, tried = table.database, []
    for zone in database.zones():
        speller = Speller(key, zone, database.dialect == "sqlite", database.is_tested)
        comparison = RowComparison(speller, judges)
        run(comparison)
        tried.append(comparison)
        if not (speller.depends_on_zone and comparison.missing + comparison.different):
            break
    best = min(tried, key=lambda each: (each.missing + each.different, each.missing))
    is_rounded = any(each.kind in ("float", "timestamp", "instant", "time") for each in key)
    if best.missing and is_rounded and not database.is_tested:
        raise CannotLookError(f"some keys were not found, but {database.dialect} may round them")
    return best


def judges_of_values(
    table: Table, output: Output, volatile: Collection[str]
) -> tuple[dict[str, Judge], dict[str, str]]:
    """The judge of each property that can be compared, and why each of the others cannot.

    `volatile` names the properties that a map fills with other values each time.
    """
    judges, left_out = {}, {}
    habits = table.loader.habits(table.database)
    for name in output.properties if table.columns else ():
        if name in output.key_properties or _METADATA.fullmatch(name):
            continue
        column = table.column(name)
        if name in volatile:
            left_out[name] = "a map gives it other values each time"
        elif column is None:
            left_out[name] = "the table has no such column"
        elif judge := judge_of(column, habits):
            judges[name] = judge
        else:
            left_out[name] = f"it is of the type {column.type or 'any'}"
    return judges, left_out


def check(table: Table, output: Output, expected: Json) -> Json:
    """The `Shortfall` of a table, against one output of an `Expectation`."""
    table.require_to_be_known()
    find_shortfall = _by_key if output.key_properties else _by_growth
    found = find_shortfall(table, output, expected)
    doubt = table.database.doubt(table.name)
    if doubt and (found["missing"] or found.get("outdated")):
        raise CannotLookError(f"some rows were not found in {table.name}, but {doubt}")
    return {"table": str(table.name), "by_key": bool(output.key_properties), **found}


def _by_growth(table: Table, output: Output, expected: Json) -> Json:
    if expected["is_filtered"] and expected["is_sample"]:
        raise CannotLookError("it has no key, and the loader's `stream_maps` filters it")
    if expected["rows_before"] is None:
        raise CannotLookError("it has no key, and its table could not be counted first")
    rows = len(output.records) if expected["is_filtered"] else expected["rows"]
    grown = table.count() - expected["rows_before"].get(str(table.name).lower(), 0)
    return {"checked": rows, "missing": min(max(rows - grown, 0), rows)}


def _by_key(table: Table, output: Output, expected: Json) -> Json:
    keys, name = output.keys, expected["replication_key"]
    if not (table.columns and keys):
        return {"checked": len(keys), "missing": len(keys)}
    judges: dict[str, Judge] = {}
    left_out: dict[str, str] = {}
    if expected["with_values"]:
        judges, left_out = judges_of_values(table, output, expected["volatile"])
    elif column := table.ordered_column(name):
        judges = {name: Recency(column, table.database.zones())}
    key = table.key(output.key_properties)
    lookup = table.lookup(key, [judge.column for judge in judges.values()], expected["rows"])
    wrong = {}

    def run(comparison: RowComparison) -> None:
        wrong[comparison] = comparison.compare(keys, output.records, lookup)

    best = in_the_best_zone(table, key, judges, run)
    unreadable = best.speller.unreadable
    if unreadable and len(wrong[best]) == unreadable:
        raise CannotLookError("it has records whose key is null, or of another type")
    return {
        "checked": len(keys) - unreadable,
        "missing": best.missing - unreadable,
        "merged": best.speller.merged,
        "outdated": best.different,
        "columns": list(dict.fromkeys(name for names in wrong[best].values() for name in names)),
        "altered": {name: sorted(kinds) for name, kinds in best.altered.items()},
        "left_out": left_out | best.unreadable,
    }
