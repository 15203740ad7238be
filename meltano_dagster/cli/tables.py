"""Tables and JSON, for people and for programs."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from meltano_dagster.masking.escapes import plain
from meltano_dagster.singer.exact_json import dump_json


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[Any]], *, title: str | None = None
) -> None:
    click.echo(table(headers, rows, title=title))


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], *, title: str | None) -> str:
    """Lay out plain columns. Nothing is wrapped or cut, so that a line can be found or copied."""
    cells = [list(headers), *([plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    lines[0] = click.style(lines[0], bold=True)
    if title:
        lines = [f"\n{title}", *(f"  {line}" for line in lines if len(cells) > 1)]
    return "\n".join(lines)


def terminal_width() -> int | None:
    """The columns of the terminal that the output goes to, or None if it goes elsewhere."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def print_json(value: Any) -> None:
    click.echo(dump_json(value, indent=2))
