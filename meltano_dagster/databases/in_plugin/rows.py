"""A loader's table: which column has each property, how large it is, and the way to its rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

from .database import Columns, Database, Scan
from .keys import CannotLookError, Column, Lookup, is_older
from .loaders import Json, Loader
from .values import parse_json

DELETED_AT = "_sdc_deleted_at"
# PipelineWise's loaders keep a column whose type has changed under such a name.
_SET_ASIDE = re.compile(r"(.+)_\d{8}_\d{4}")
# Rows that are quick to count.
_FEW_ROWS = 250_000
# Rows that are quick to read through, where the key has no index.
_SCANNED_ROWS = 1_000_000
# Rows that are worth counting twice, for a stream with no key.
_COUNTED_ROWS = 20_000_000


class Table:
    """The table that one of a loader's outputs goes into, as it now is."""

    def __init__(self, loader: Loader, database: Database, output: str) -> None:
        self.loader, self.database = loader, database
        self.name = loader.table(output)
        self.columns = database.columns(self.name)
        self._output = output
        self._by_spelling: dict[tuple[object, str], list[Column]] = defaultdict(list)
        for spell in _SPELLINGS:
            for column in self.columns:
                self._by_spelling[spell, spell(column.name)].append(column)

    def column(self, name: str) -> Column | None:
        """The column for a property. Loaders change its case, and some its punctuation too."""
        return self.loader.inner_column(name) or self.named(self.loader.column(self._output, name))

    def named(self, name: str) -> Column | None:
        for spell in _SPELLINGS:
            matching = self._by_spelling[spell, spell(name)]
            if len(matching) == 1:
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

    def ordered_column(self, name: str | None) -> Column | None:
        """A replication key's column, if it is known to keep a number or a time in order."""
        column = self.column(name) if name and self.database.is_tested else None
        if column is None or column.kind in ("other", "boolean", "uuid", "time"):
            return None
        return column if column.kind != "float" or "double" in column.type.lower() else None

    def require_to_be_known(self) -> None:
        """Raise if it was not found, in a database that may spell its name in another way."""
        if not (self.columns or self.database.is_tested):
            raise CannotLookError(f"the table {self.name} was not found under that name")

    def lookup(self, key: Columns, more: Columns, rows_sent: int) -> Lookup:
        """The way to find rows by their keys, unless that would read through a large table."""
        database, name = self.database, self.name
        if database.is_indexed(name, key):
            return partial(database.find, name, key, more)
        most = max(_SCANNED_ROWS, 10 * rows_sent)
        if (database.estimate(name) or database.count(name, most + 1)) > most:
            raise CannotLookError(f"{name} is large, and has no index on its key")
        return partial(database.scan_for, name, key, more)

    def status(self, counts: bool) -> Json:
        """Whether it is there and has rows and, if `counts` and it is cheap, how many."""
        exists = bool(self.columns)
        has_rows = exists and self.database.count(self.name, 1) > 0
        rows, is_estimate = self._size(_FEW_ROWS) if has_rows and counts else (None, False)
        return {
            "output": self._output,
            "table": str(self.name),
            "exists": exists,
            "is_certain": self.database.is_tested,
            "has_rows": has_rows,
            "row_count": rows if has_rows or not exists else 0,
            "is_estimate": is_estimate,
            "set_aside": [old.name for old, _ in self._replaced_columns()],
        }

    def count(self) -> int:
        """Exactly how many rows it has."""
        rows, is_estimate = self._size(_COUNTED_ROWS) if self.columns else (0, False)
        if rows is None or is_estimate:
            raise CannotLookError(f"it has no key, and {self.name} is too large to count")
        return rows

    def count_beyond(self, replication_key: str, texts: list[str]) -> int:
        """How many of some replication values, as JSON, are newer than all of its rows."""
        database, column = self.database, self.ordered_column(replication_key)
        if column is None or column.kind == "text":
            return 0
        is_small = (database.estimate(self.name) or 0) <= 2 * _FEW_ROWS
        is_cheap = is_small or database.is_indexed(self.name, [column])
        values = list(map(parse_json, texts))
        newest = database.greatest(self.name, column, str(values[-1])) if is_cheap else None
        if newest is None:
            return 0
        zones = database.zones()
        return sum(is_older(newest, each, zones) for each in values)

    def emptied_columns(self, set_aside: list[str]) -> list[str]:
        """The columns that took the place of these, and lack some value that the old one has."""
        return [
            new.name
            for old, new in self._replaced_columns()
            if old.name in set_aside and self.has_values(old, unless=new)
        ]

    def has_values(self, column: Column, unless: Column | None, most: int | None = None) -> bool:
        """Whether a column has a value in the first rows that have none in another."""
        try:
            rows = self.database.rows(Scan(self.name, [], [column], unless))
            return any(value is not None for (value,) in islice(rows, most))
        finally:
            self.database.rest()

    def _replaced_columns(self) -> Iterator[tuple[Column, Column]]:
        """Each column that the loader has set aside, with the one that took its name."""
        for old in self.columns:
            match = _SET_ASIDE.fullmatch(old.name)
            if match and (new := self.named(match[1])):
                yield old, new

    def _size(self, few: int) -> tuple[int | None, bool]:
        """Its rows, and whether that is an estimate. A row store counts only about a `few`."""
        database = self.database
        if not database.is_row_store:
            return database.count(self.name), False
        estimate = database.estimate(self.name) or 0
        if estimate > few:
            return estimate, True
        rows = database.count(self.name, 2 * few)
        return (rows if rows < 2 * few else None), False


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, str.lower, _letters)
