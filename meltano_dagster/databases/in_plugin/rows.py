"""The one comparison of rows: records that a loader was sent, set against one of its tables."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from .database import Columns, Database, Scan
from .keys import CannotLookError, Column, Key, Lookup, Speller
from .loaders import Json, Loader, Output
from .values import DIFFERENT, EQUAL, UNKNOWN, Judge, judge_of

DELETED_AT = "_sdc_deleted_at"
# A plugin writes its own values into these, which are other ones in each run.
_METADATA = re.compile("_(sdc|airbyte)_.*")
# PipelineWise's loaders keep a column whose type has changed under such a name.
_SET_ASIDE = re.compile(r"(.+)_\d{8}_\d{4}")
# Rows that are quick to read through, where the key has no index.
_SCANNED_ROWS = 1_000_000

Found = Mapping[int, Sequence[Key]]
"""The rows of each record that has any, by the record's place."""


class Match(NamedTuple):
    """How some records fare against a table, with their keys spelt in one time zone."""

    speller: Speller
    missing: int
    wrong: int
    """How many of the others have a row that is not theirs, or not as they were sent."""
    found: Found


class Table:
    """The table that one of a loader's outputs goes into, as it now is."""

    def __init__(self, loader: Loader, database: Database, output: str) -> None:
        self.loader, self.database = loader, database
        self.name = loader.table(output)
        self.columns = database.columns(self.name)
        self._output = output
        self._by_spelling: list[dict[str, list[Column]]] = []
        for spell in _SPELLINGS:
            self._by_spelling.append(defaultdict(list))
            for column in self.columns:
                self._by_spelling[-1][spell(column.name)].append(column)

    def column(self, name: str) -> Column | None:
        """The column for a property. Loaders change its case, and some its punctuation too."""
        return self.loader.inner_column(name) or self.named(self.loader.column(self._output, name))

    def named(self, name: str) -> Column | None:
        for spell, columns in zip(_SPELLINGS, self._by_spelling):  # noqa: B905
            if len(matching := columns.get(spell(name), [])) == 1:
                return matching[0]
        return None

    def key(self, names: Sequence[str]) -> list[Column]:
        columns = []
        for name in names:
            column = self.column(name)
            if column is None:
                raise CannotLookError(f"{self.name} has no column for the key '{name}'")
            if column.kind == "other" and self.database.dialect != "sqlite":
                raise CannotLookError(f"its key '{name}' is of the type {column.type}")
            columns.append(column)
        return columns

    def replaced_columns(self) -> Iterator[tuple[Column, Column]]:
        """Each column that the loader has set aside, with the one that took its name."""
        for old in self.columns:
            match = _SET_ASIDE.fullmatch(old.name)
            if match and (new := self.named(match[1])):
                yield old, new

    def has_values(self, column: Column, unless: Column | None, most: int | None = None) -> bool:
        """Whether a column has a value in the first rows that have none in another."""
        try:
            rows = self.database.rows(Scan(self.name, [], [column], unless))
            return any(value is not None for (value,) in islice(rows, most))
        finally:
            self.database.rest()

    def require_to_be_known(self) -> None:
        """Raise if it was not found, in a database that may spell its name in another way."""
        if not (self.columns or self.database.is_tested):
            raise CannotLookError(f"the table {self.name} was not found under that name")

    def find(
        self, output: Output, more: Columns, rows_sent: int, count_wrong: Callable[[Found], int]
    ) -> Match:
        """Look up the row of each record, as its key and then its values in `more`."""
        key, keys = self.key(output.key_properties), keys_of(output)
        lookup = self._lookup(key, more, rows_sent)

        def attempt(speller: Speller) -> Match:
            found = speller.find(keys, lookup)
            wrong = count_wrong(found) if speller.depends_on_zone else 0
            return Match(speller, len(keys) - speller.unreadable - len(found), wrong, found)

        return self.in_the_best_zone(key, attempt)

    def in_the_best_zone(self, key: Columns, attempt: Callable[[Speller], Match]) -> Match:
        """The attempt whose time zone leaves the fewest records without their rows.

        One zone holds for all keys. Else a lost 10:00+02:00 would pass for the row of 08:00. And
        values count too, since in an hourly series another zone finds a row for almost any key.
        """
        database, matches = self.database, []
        for zone in database.zones():
            speller = Speller(key, zone, database.dialect == "sqlite", database.is_tested)
            match = attempt(speller)
            matches.append(match)
            if not (speller.depends_on_zone and match.missing + match.wrong):
                break
        best = min(matches, key=lambda each: (each.missing + each.wrong, each.missing))
        is_rounded = any(each.kind in ("float", "timestamp", "instant", "time") for each in key)
        if best.missing and is_rounded and not database.is_tested:
            raise CannotLookError(
                f"some keys were not found, but {database.dialect} may round them"
            )
        return best

    def _lookup(self, key: Columns, more: Columns, rows_sent: int) -> Lookup:
        """The way to find rows by their keys, unless that would read through a large table."""
        database, name = self.database, self.name
        if database.is_indexed(name, key):
            return partial(database.find, name, key, more)
        most = max(_SCANNED_ROWS, 10 * rows_sent)
        if (database.estimate(name) or database.count(name, most + 1)) > most:
            raise CannotLookError(f"{name} is large, and has no index on its key")
        return partial(database.scan_for, name, key, more)


class RowComparison:
    """The comparison of an output's records with their rows, which notes what it finds by column.

    A row has the columns of the key, and then `columns`. `volatile` names the properties that a
    map fills with other values each time.
    """

    def __init__(self, table: Table, output: Output, volatile: Collection[str]) -> None:
        self.judges: dict[str, Judge] = {}
        self.left_out: dict[str, str] = {}
        """Why each of these properties is not compared, or not in every row."""
        self.altered: dict[str, set[str]] = defaultdict(set)
        habits = table.loader.habits(table.database)
        for name in output.properties:
            if name in output.key_properties or _METADATA.fullmatch(name):
                continue
            column = table.column(name)
            if name in volatile:
                self.left_out[name] = "a map gives it other values each time"
            elif column is None:
                self.left_out[name] = "the table has no such column"
            elif judge := judge_of(column, habits):
                self.judges[name] = judge
            else:
                self.left_out[name] = f"it is of the type {column.type or 'any'}"

    @property
    def columns(self) -> list[Column]:
        return [judge.column for judge in self.judges.values()]

    def differences(self, records: Sequence[Json], found: Found) -> dict[int, list[str]]:
        """The different columns of each record that has any."""
        places = [place for place, rows in found.items() for _ in rows]
        rows = [row for its in found.values() for row in its]
        paired = [records[place] for place in places]
        different = defaultdict(list)
        # Column by column, so that the values which are plainly equal cost no Python.
        for number, (name, judge) in enumerate(self.judges.items(), -len(self.judges)):
            sent = [record.get(name) for record in paired]
            stored = list(map(itemgetter(number), rows))
            for pair in judge.suspects(sent, stored):
                verdict = judge.verdict(sent[pair], stored[pair])
                if verdict == EQUAL:
                    continue
                if verdict == DIFFERENT:
                    different[pair].append(name)
                elif verdict == UNKNOWN:
                    self.left_out[name] = f"some values cannot be read as {judge.column.type}"
                else:
                    self.altered[name].add(verdict)
        # A loader that appends has a row for each version, and one of them must be right.
        wrong_rows = Counter(places[pair] for pair in different)
        return {
            places[pair]: names
            for pair, names in different.items()
            if wrong_rows[places[pair]] == len(found[places[pair]])
        }


def keys_of(output: Output) -> list[Key]:
    each = ([record.get(name) for record in output.records] for name in output.key_properties)
    return list(zip(*each))  # noqa: B905


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, str.lower, _letters)
