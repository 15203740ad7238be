"""The commands that make a project ready for Dagster, and serve it: `prepare` and `dev`."""

from __future__ import annotations

from contextlib import closing

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_table
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.operations import prepare as operations
from meltano_dagster.operations.dev import DevServer, dagster_home
from meltano_dagster.operations.prepared import Prepared
from meltano_dagster.project.pairs import plan_pairs, unpaired_extractors
from meltano_dagster.project.project import MeltanoProject


@click.command()
@options.installs
@options.database_uri
@pass_app
def prepare(app: App) -> None:
    """Lock and install plugins, discover streams and parse dbt, for Dagster to load."""
    with app.run_context() as context:
        outcome = operations.prepare(context)
        _summarize(outcome.project, outcome.prepared)
    if outcome.failures:
        raise MeltanoDagsterError(
            f"These could not be prepared: {', '.join(outcome.failures)}.", "All the rest is ready."
        )


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", "-p", type=click.IntRange(1, 65535), default=3000, show_default=True, help="Its port."
)
@options.installs
@options.database_uri
@pass_app
def dev(app: App, host: str, port: int) -> None:
    """Prepare the project and open it in Dagster, which then follows each edit."""
    from meltano_dagster.orchestration.execution.dev_runs import DevRuns  # Slow to import.

    workspace = app.workspace()
    with app.run_context(workspace) as context:
        server = DevServer(context, host, port, shown=set(map(str, workspace.project.warnings)))
        server.raise_if_port_is_taken()
        outcome = operations.prepare(context)
        _summarize(outcome.project, outcome.prepared)
        is_private = not workspace.inputs.shell.get("DAGSTER_HOME")
        with closing(DevRuns(dagster_home(workspace), is_private=is_private)) as runs:
            server.serve(outcome.dbt_directories, runs)


def _summarize(project: MeltanoProject, prepared: Prepared) -> None:
    rows = []
    pairs = plan_pairs(project, prepared.with_state)
    for pair in pairs:
        count = len(known.streams) if (known := prepared.pairs.get(pair.key)) else 0
        assets = f"{count} stream{'' if count == 1 else 's'}" if count else "one asset"
        if known and not known.selected:
            assets = "one asset, with no stream selected"
        rows.append([f"{pair.extractor.name} to {pair.loader.name}", assets])
    rows += [[each.name, "no loader chosen"] for each in unpaired_extractors(project, pairs)]
    for name, dbt in prepared.dbt.items():
        sources = len(dbt.links) + len(dbt.notes)
        rows.append([name, f"models, with {len(dbt.links)} of {sources} sources linked to streams"])
    if rows:
        print_table(["Part", "In Dagster"], rows)
    elif not prepared.errors:
        click.echo("There are no assets yet. Add an extractor and a loader: `meltano-dagster add`.")
