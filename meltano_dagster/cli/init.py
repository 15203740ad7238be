"""`init`."""

from __future__ import annotations

import shlex

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.operations.manage import new_project


@click.command()
@click.argument("folder", required=False)
@click.option("--force", is_flag=True, help="Replace a meltano.yml that is there.")
@options.ignored_flag("--no-usage-stats")  # Always so.
@options.database_uri
@pass_app
def init(app: App, folder: str | None, force: bool) -> None:
    """Make a new project in FOLDER, which may be `.`."""
    name: str = folder or click.prompt("The folder for the new project")
    root = (app.cwd / name).resolve()
    new_project.init(root, force=force)
    steps = [
        *([] if root == app.cwd else [f"cd {shlex.quote(name)}"]),
        "meltano-dagster discover extractors",
        "meltano-dagster add extractor NAME",
        "meltano-dagster add loader NAME",
        "meltano-dagster dev",
    ]
    click.echo("\n  ".join([f"Made a project in {root}. Next:\n", *steps]))
