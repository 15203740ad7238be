"""`verify`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.load.remedies import worded
from meltano_dagster.masking.escapes import plain
from meltano_dagster.operations import verify as operations
from meltano_dagster.operations.run import request_for
from meltano_dagster.operations.verify import Comparison

_HEADERS = ("Stream", "Table", "Source", "Destination", "Missing", "Deleted at source")


@click.command()
@options.pair
@click.argument("streams", nargs=-1)
@options.mappings
@options.skip_mappings
@click.option("--state-id", help="The state ID, if it is not the pair's own.")
@click.option("--state-id-suffix", help="End the state ID with this.")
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
    mappings: tuple[str, ...],
    skip_mappings: bool,
    state_id: str | None,
    state_id_suffix: str | None,
    output_format: str,
    installs: bool | None,
) -> None:
    """Compare the keys of the source with those at the destination, and exit 1 if they differ.

    It reads the streams in full, or all that are selected. It loads nothing and leaves state alone.
    """
    chosen = mappings if mappings or skip_mappings else None
    flags = {"state_id_suffix": state_id_suffix}
    with app.run_context(app.workspace(), installs=installs) as context:
        context, request = request_for(context, extractor, loader, flags, chosen, state_id)
        comparisons = operations.compare(context, request, streams)
        refusal = operations.refusal_of(comparisons)
        problem = refusal and worded(refusal, request, context.workspace)
        mask = context.masker.mask_values
        keys = [
            mask({"missing_keys": c.missing_keys, "deleted_keys": c.deleted_keys})
            for c in comparisons
        ]
    if output_format == "json":
        print_json([each.as_json() | its for each, its in zip(comparisons, keys, strict=True)])
    else:
        print_table(_HEADERS, map(_row, comparisons))
        for each, its in zip(comparisons, keys, strict=True):
            _print_keys(f"Missing from {each.table}", its["missing_keys"], each.missing)
            _print_keys(f"Deleted at the source of {each.table}", its["deleted_keys"], each.deleted)
    if problem:
        raise MeltanoDagsterError(problem.message, problem.hint, code=problem.code)


def _row(each: Comparison) -> list[str]:
    counts = (each.at_source or 0, each.at_destination or 0, each.missing, each.deleted)
    return [each.stream, each.table or "", *("?" if each.reason else f"{n:,}" for n in counts)]


def _print_keys(title: str, keys: Sequence[Sequence[str]], total: int) -> None:
    if keys:
        texts = [key[0] if len(key) == 1 else f"({', '.join(key)})" for key in keys]
        more = f", and {total - len(keys):,} more" if total > len(keys) else ""
        click.echo(plain(f"{title}: {', '.join(texts)}{more}"))
