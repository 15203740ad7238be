"""The columns of a table that no record fills any more, and that still have values."""

from __future__ import annotations

from collections.abc import Sequence

from .database import quoted
from .rows import Table

# A column is not read to its end. Rows from before a mask are among a table's first.
_MOST_ROWS = 50_000
_WITH_BACKTICKS = ("bigquery", "mysql", "mariadb")


def removing_statements(table: Table, dropped: Sequence[str], kept: Sequence[str]) -> list[str]:
    """A statement for each column that has values of a `dropped` property, or of one inside it."""
    own = {table.column(name) for name in dropped} - {table.column(name) for name in kept}
    flattened = tuple(f"{name.lower()}__" for name in dropped)
    in_use = {name.lower() for name in kept}
    left = [
        column
        for column in table.columns
        if column in own or column.name.lower().startswith(flattened)
        if column.name.lower() not in in_use and table.has_values(column, None, _MOST_ROWS)
    ]
    quote = _backticked if table.database.dialect in _WITH_BACKTICKS else quoted
    name = ".".join(map(quote, filter(None, [table.name.schema, table.name.name])))
    if table.database.dialect == "duckdb":  # It drops no column that stands before the key.
        return [f"UPDATE {name} SET {quote(column.name)} = NULL;" for column in left]
    return [f"ALTER TABLE {name} DROP COLUMN {quote(column.name)};" for column in left]


def _backticked(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
