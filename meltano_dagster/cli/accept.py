"""`accept`."""

from __future__ import annotations

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.operations import accept as accept_operations


@click.command()
@click.argument("blocks", nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Show the changes, and accept none.")
@options.state_id
@options.state_id_suffix
@options.installs
@options.database_uri
@pass_app
def accept(
    app: App,
    /,
    blocks: tuple[str, ...],
    dry_run: bool,
    state_id: str | None,
    state_id_suffix: str | None,
) -> None:
    """Accept a source's streams and columns as they are now, for pairs, jobs or schedules.

    \b
    meltano-dagster accept tap-csv target-duckdb
    """
    if state_id and state_id_suffix:
        raise click.UsageError("Give --state-id or --state-id-suffix, and not both.")
    with app.run_context() as context:
        accept_operations.accept(
            context, blocks, state_id=state_id, state_id_suffix=state_id_suffix, dry_run=dry_run
        )
