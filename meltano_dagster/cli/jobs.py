"""`job`."""

from __future__ import annotations

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.operations import entries

_tasks = click.option(
    "--tasks", required=True, help="One task, or a YAML list: '[tap-a target-b, dbt:run]'."
)


@click.group()
@options.database_uri
def job() -> None:
    """Name sequences of pairs and commands, for `run` and for Dagster."""


@job.command("list")
@click.argument("name", required=False)
@options.text_or_json
@pass_app
def list_(app: App, name: str | None, output_format: str) -> None:
    """List the jobs, or one."""
    project = app.workspace(use_default_environment=False).project
    jobs = [project.job(name)] if name else list(project.jobs.values())
    if output_format == "json":
        listed = [{"job_name": each.name, "tasks": each.tasks} for each in jobs]
        print_json(listed[0] if name else {"jobs": listed})
    else:
        print_table(["Job", "Tasks"], [[each.name, " ".join(each.words)] for each in jobs])


@job.command()
@click.argument("name")
@_tasks
@pass_app
def add(app: App, name: str, tasks: str) -> None:
    """Add a job."""
    entries.add_job(app.workspace(use_default_environment=False), name, tasks)
    click.echo(f"Added the job '{name}'.")


@job.command("set")
@click.argument("name")
@_tasks
@pass_app
def set_(app: App, name: str, tasks: str) -> None:
    """Replace a job's tasks."""
    entries.set_job(app.workspace(use_default_environment=False), name, tasks)
    click.echo(f"Updated the job '{name}'.")


@job.command()
@click.argument("name")
@pass_app
def remove(app: App, name: str) -> None:
    """Remove a job."""
    workspace = app.workspace(use_default_environment=False)
    entries.remove_job(workspace, name)
    click.echo(f"Removed the job '{name}'.")
    for schedule in workspace.project.schedules.values():
        if schedule.job == name:
            app.warn(f"The schedule '{schedule.name}' still names it.")
