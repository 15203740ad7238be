"""`environment`."""

from __future__ import annotations

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.operations import entries
from meltano_dagster.runtime.workspace import NO_ENVIRONMENT


@click.group()
@options.database_uri
@pass_app
def environment(app: App) -> None:
    """Add, list and remove environments."""
    app.environment = NO_ENVIRONMENT  # The one that the shell names may be about to be added.


@environment.command()
@click.argument("name")
@pass_app
def add(app: App, name: str) -> None:
    """Add an environment."""
    entries.add_environment(app.workspace(), name)
    click.echo(f"Created new environment '{name}'")


@environment.command()
@click.argument("name")
@pass_app
def remove(app: App, name: str) -> None:
    """Remove an environment, with the settings that it holds."""
    workspace = app.workspace()
    entries.remove_environment(workspace, name)
    click.echo(f"Removed environment '{name}'")
    if workspace.resolver.settings["default_environment"] == name:
        app.warn("default_environment still names it.")


@environment.command("list")
@pass_app
def list_(app: App) -> None:
    """List the environments."""
    for name in app.workspace().project.environments:
        click.echo(name)
