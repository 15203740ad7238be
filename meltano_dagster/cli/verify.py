"""`verify`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import get_args

import click
from msgspec.structs import replace

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.masking.escapes import plain
from meltano_dagster.operations.run import request_for
from meltano_dagster.operations.verify import run as operations
from meltano_dagster.operations.verify.comparison import Comparison, Deleted, Keys, VerifyRequest

_COUNTS = {
    "Source": "at_source",
    "Destination": "at_destination",
    "Missing": "missing",
    "Different": "different",
    "Pending": "pending",
    "Deleted at source": "deleted",
}
_KEYS = ("missing_keys", "different_keys", "deleted_keys")


@click.command()
@options.pair
@click.argument("streams", nargs=-1)
@click.option("--repair", is_flag=True, help="Send the loader the missing and different rows.")
@click.option(
    "--deleted",
    type=click.Choice(get_args(Deleted)),
    default="report",
    help="What to do with rows that are gone from the source.",
)
@click.option("--force", is_flag=True, help="Mark or remove even more than half of a table.")
@options.mappings
@options.skip_mappings
@options.state_id
@options.state_id_suffix
@options.text_or_json
@options.installs
@options.database_uri
@pass_app
def verify(
    app: App,
    /,
    extractor: str,
    loader: str,
    streams: tuple[str, ...],
    repair: bool,
    deleted: Deleted,
    force: bool,
    mappings: tuple[str, ...],
    skip_mappings: bool,
    state_id: str | None,
    state_id_suffix: str | None,
    output_format: str,
) -> None:
    """Compare the rows of the source with those at the destination, and exit 1 if they differ.

    It reads the streams in full, or all that are selected. It leaves state alone.
    """
    chosen = mappings if mappings or skip_mappings else None
    flags = {"state_id_suffix": state_id_suffix}
    with app.run_context() as context:
        context, load = request_for(context, extractor, loader, flags, chosen, state_id)
        result = operations.verify(context, VerifyRequest(load, streams, repair, deleted, force))
        mask = context.masker.mask_values
        comparisons = [replace(each, **mask(_keys(each))) for each in result.comparisons]
        if output_format == "json":
            print_json([each.as_json() | _keys(each) for each in comparisons])
        else:
            print_table(("Stream", "Table", *_COUNTS), map(_row, comparisons))
            for each in comparisons:
                for line in _remarks(each):
                    click.echo(plain(line))
        if result.refusals:
            raise RefusedError(result.refusals, load, context.workspace)


def _keys(each: Comparison) -> dict[str, Keys]:
    return {name: getattr(each, name) for name in _KEYS}


def _row(each: Comparison) -> list[str]:
    counts = ("?" if each.reason else f"{getattr(each, name):,}" for name in _COUNTS.values())
    return [each.stream, each.table or "", *counts]


def _remarks(each: Comparison) -> Iterator[str]:
    table, columns = each.table, ", ".join(each.different_columns)
    for title, keys, total in (
        (f"Missing from {table}", each.missing_keys, each.missing),
        (f"Different in {table} ({columns})", each.different_keys, each.different),
        (f"Deleted at the source of {table}", each.deleted_keys, each.deleted),
    ):
        texts = [key[0] if len(key) == 1 else f"({', '.join(key)})" for key in keys]
        more = f", and {total - len(keys):,} more" if total > len(keys) else ""
        if keys:
            yield f"{title}: {', '.join(texts)}{more}"
    for title, count in (
        ("Duplicates in", each.duplicates),
        ("Rows repaired in", each.repaired),
        ("Rows marked as deleted in", each.marked),
        ("Rows removed from", each.removed),
    ):
        if count:
            yield f"{title} {table}: {count:,}"
    if each.left_out:
        reasons = (f"{name} ({reason})" for name, reason in each.left_out.items())
        yield f"Columns not compared in {table}: {', '.join(reasons)}"
