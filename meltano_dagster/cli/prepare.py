"""`prepare` and `dev`."""

from __future__ import annotations

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_table
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.operations import prepare as operations
from meltano_dagster.operations.prepared import read_prepared
from meltano_dagster.runtime.pairs import plan_pairs


@click.command()
@options.installs
@options.database_uri
@pass_app
def prepare(app: App, installs: bool | None) -> None:
    """Lock and install plugins, discover streams and parse dbt, for Dagster to load."""
    if failed := _prepare(app, installs):
        raise MeltanoDagsterError(
            f"These could not be prepared: {', '.join(failed)}.", "All the rest is ready."
        )


def _prepare(app: App, installs: bool | None) -> list[str]:
    with app.runner(app.workspace(), installs=installs) as runner:
        failed = operations.prepare(runner)
        prepared, pairs = read_prepared(runner.workspace), plan_pairs(runner.workspace.project)
    rows = [
        [
            f"{pair.extractor.name} to {pair.loader.name}",
            f"{len(known.streams)} streams"
            if (known := prepared.pairs.get(pair.key))
            else "one asset",
        ]
        for pair in pairs
    ]
    rows += [
        [name, f"{len(dbt.links)} of {len(dbt.links) + len(dbt.notes)} sources linked to streams"]
        for name, dbt in prepared.dbt.items()
    ]
    if rows:
        print_table(["Prepared", "As"], rows)
    return failed
