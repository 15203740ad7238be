"""`preview`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, table, terminal_width
from meltano_dagster.masking.escapes import plain
from meltano_dagster.operations import preview as operations
from meltano_dagster.operations.preview import Sample
from meltano_dagster.singer.exact_json import dump_json

_LONGEST_CELL = 36  # A UUID fits.
_GAP = 2


@click.command()
@click.argument("extractor")
@click.argument("streams", nargs=-1)
@options.limit(default=10, of="rows of each stream")
@click.option(
    "--loader",
    metavar="NAME",
    help="Use this pair's mappings, not those common to all, and show its tables.",
)
@options.mappings
@options.skip_mappings
@options.formats("table", "json", about="A table cuts long values in a terminal.")
@options.installs
@options.database_uri
@pass_app
def preview(
    app: App,
    /,
    extractor: str,
    streams: tuple[str, ...],
    limit: int,
    loader: str | None,
    mappings: tuple[str, ...],
    skip_mappings: bool,
    output_format: str,
) -> None:
    """Show the first rows of some streams, or of all, as a loader would get them.

    They are selected, excluded, mapped and held back as in a load. No loader runs, so each value
    that its own `stream_maps` may change, drop or filter out is hidden. Nothing is stored, and no
    replication slot is read.
    """
    chosen = mappings if mappings or skip_mappings else None
    with app.run_context() as context:
        found = operations.preview(
            context, extractor, streams, limit=limit, loader=loader, mappings=chosen
        )
        app.reporter.summarize()  # The progress makes way for the rows.
        if output_format == "json":
            print_json({sample.name: sample.records for sample in found.samples})
        elif found.samples:
            click.echo("\n\n".join(_shown(sample, limit) for sample in found.samples))
        if found.error:
            raise found.error


def _shown(sample: Sample, limit: int) -> str:
    """A stream's title and rows. Columns that do not fit a terminal follow in further tables."""
    count, width = len(sample.records), terminal_width()
    amount = f"{'first ' if count == limit else ''}{count:,} row{'' if count == 1 else 's'}"
    title = " -> ".join(filter(None, [sample.name, sample.table]))
    names = sorted(sample.columns, key=lambda name: name.startswith("_sdc_"))  # Those come last.
    columns = [
        [
            _cell(name, None),
            sample.columns[name],
            *(_cell(row.get(name), width) for row in sample.records),
        ]
        for name in names
    ]
    tables = []
    for panel in _panels(columns, width):
        header, *rows = zip(*panel, strict=True)
        tables.append(table(header, rows, title=None))
    return "\n".join([f"{plain(title)} ({amount})", "\n\n".join(tables)]).rstrip()


def _cell(value: Any, width: int | None) -> str:
    """A value on one line. Only a terminal, which has a `width`, gets it cut."""
    is_plain_text = isinstance(value, str) and value.isprintable() and value not in ("", "null")
    text = value if is_plain_text else dump_json(value)
    return f"{text[: _LONGEST_CELL - 3]}..." if width and len(text) > _LONGEST_CELL else text


def _panels(columns: Sequence[list[str]], width: int | None) -> Iterator[list[list[str]]]:
    panel: list[list[str]] = []
    used = 0
    for column in columns:
        length = max(map(len, column))
        if panel and width and used + length > width:
            yield panel
            panel, used = [], 0
        panel.append(column)
        used += length + _GAP
    if panel:
        yield panel
