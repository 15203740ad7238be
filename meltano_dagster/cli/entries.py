"""The commands `environment`, `job` and `schedule`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.masking.masker import Masker
from meltano_dagster.operations import entries
from meltano_dagster.operations.status import last_success
from meltano_dagster.project import intervals
from meltano_dagster.project.entries import TRANSFORM_MODES, Schedule
from meltano_dagster.runtime.workspace import NO_ENVIRONMENT, Workspace


@click.group()
@options.database_uri
@pass_app
def environment(app: App) -> None:
    """Add, list and remove environments."""
    app.environment = NO_ENVIRONMENT  # The one that the shell names may be about to be added.


@environment.command("add")
@click.argument("name")
@pass_app
def add_environment(app: App, name: str) -> None:
    """Add an environment."""
    entries.add_environment(app.workspace(), name)
    click.echo(f"Created new environment '{name}'")


@environment.command("remove")
@click.argument("name")
@pass_app
def remove_environment(app: App, name: str) -> None:
    """Remove an environment, with the settings that it holds."""
    workspace = app.workspace()
    entries.remove(workspace, "environments", workspace.project.environment(name))
    click.echo(f"Removed environment '{name}'")
    if workspace.resolver.settings["default_environment"] == name:
        app.warn(Problem("default_environment still names it.", code="still-named"))


@environment.command("list")
@pass_app
def list_environments(app: App) -> None:
    """List the environments."""
    for name in app.workspace().project.environments:
        click.echo(name)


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
def list_jobs(app: App, name: str | None, output_format: str) -> None:
    """List the jobs, or one."""
    project = app.workspace(use_default_environment=False).project
    jobs = [project.job(name)] if name else list(project.jobs.values())
    if output_format == "json":
        listed = [{"job_name": each.name, "tasks": each.tasks} for each in jobs]
        print_json(listed[0] if name else {"jobs": listed})
    else:
        print_table(["Job", "Tasks"], [[each.name, " ".join(each.words)] for each in jobs])


@job.command("add")
@click.argument("name")
@_tasks
@pass_app
def add_job(app: App, name: str, tasks: str) -> None:
    """Add a job."""
    entries.add_job(app.workspace(use_default_environment=False), name, tasks)
    click.echo(f"Added the job '{name}'.")


@job.command("set")
@click.argument("name")
@_tasks
@pass_app
def set_job(app: App, name: str, tasks: str) -> None:
    """Replace a job's tasks."""
    entries.set_job(app.workspace(use_default_environment=False), name, tasks)
    click.echo(f"Updated the job '{name}'.")


@job.command("remove")
@click.argument("name")
@pass_app
def remove_job(app: App, name: str) -> None:
    """Remove a job."""
    workspace = app.workspace(use_default_environment=False)
    entries.remove(workspace, "jobs", workspace.project.job(name))
    click.echo(f"Removed the job '{name}'.")
    for schedule in workspace.project.schedules.values():
        if schedule.job == name:
            app.warn(Problem(f"The schedule '{schedule.name}' still names it.", code="still-named"))


_KEYS = ("interval", "job", "extractor", "loader", "transform")  # As they are written.
_INTERVAL_HELP = "A cron expression, a preset from `@hourly` to `@yearly`, or `@manual` for never."
_what_it_runs = options.stacked(
    click.option("--job", help="The job to run."),
    click.option("--extractor", help="In place of a job: the extractor to run."),
    click.option("--loader", help="In place of a job: the loader to run."),
    click.option("--transform", type=click.Choice(TRANSFORM_MODES), help="As for `elt`."),
    pass_app,
)


class _AddByDefault(click.Group):
    """A group that takes `schedule NAME --interval ...` for `schedule add`, as Meltano's does."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        adds = args[0] not in self.commands and any(a.startswith("--interval") for a in args)
        return super().resolve_command(ctx, ["add", *args] if adds else args)


@click.group(cls=_AddByDefault)
@options.database_uri
def schedule() -> None:
    """Run jobs and pairs at intervals. Dagster keeps the time."""


@schedule.command("add")
@click.argument("name")
@click.option("--interval", required=True, help=_INTERVAL_HELP)
@_what_it_runs
def add_schedule(app: App, /, name: str, **fields: str | None) -> None:
    """Add a schedule."""
    if not (fields["job"] or (fields["extractor"] and fields["loader"])):
        raise click.UsageError("Give --job, or else --extractor and --loader.")
    _edit(app, entries.add_schedule, name, fields)
    click.echo(f"Added the schedule '{name}'.")


@schedule.command("set")
@click.argument("name")
@click.option("--interval", help=_INTERVAL_HELP)
@_what_it_runs
def set_schedule(app: App, /, name: str, **fields: str | None) -> None:
    """Change a schedule."""
    _edit(app, entries.set_schedule, name, fields)
    click.echo(f"Updated the schedule '{name}'.")


@schedule.command("remove")
@click.argument("name")
@pass_app
def remove_schedule(app: App, name: str) -> None:
    """Remove a schedule."""
    workspace = app.workspace(use_default_environment=False)
    entries.remove(workspace, "schedules", workspace.project.schedule(name))
    click.echo(f"Removed the schedule '{name}'.")


@schedule.command("list")
@options.text_or_json
@pass_app
def list_schedules(app: App, output_format: str) -> None:
    """List the schedules."""
    workspace = app.workspace(use_default_environment=False)
    schedules = list(workspace.project.schedules.values())
    if output_format == "json":
        by_kind = {
            "job": [_as_json(workspace, each) for each in schedules if each.job],
            "elt": [_as_json(workspace, each) for each in schedules if not each.job],
        }
        print_json({"schedules": by_kind})
    else:
        rows = [[each.name, each.interval or "", " ".join(_words(each))] for each in schedules]
        print_table(["Schedule", "Interval", "Runs"], rows)


@schedule.command(
    "run", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@click.argument("name")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@pass_app
def run_schedule(app: App, name: str, arguments: tuple[str, ...]) -> None:
    """Run a schedule now, with its `env`. Further options go to `run` or `elt`."""
    from meltano_dagster.cli import run as run_commands  # Slow to import.

    project = app.workspace(use_default_environment=False).project
    app.schedule = project.schedule(name)
    if app.schedule.job:
        project.job(app.schedule.job, app.schedule.location)
    command_name, *words = _words(app.schedule)
    command: click.Command = getattr(run_commands, command_name)
    parent = click.get_current_context().find_root()
    with command.make_context(command_name, [*words, *arguments], parent) as context:
        command.invoke(context)


def _words(schedule: Schedule) -> list[str]:
    if schedule.job:
        return ["run", schedule.job]
    pair = [str(schedule.extractor), str(schedule.loader)]
    return ["elt", *pair, f"--transform={schedule.transform}", f"--state-id={schedule.name}"]


def _as_json(workspace: Workspace, schedule: Schedule) -> dict[str, Any]:
    with workspace.for_schedule(schedule) as scheduled:
        env = Masker(scheduled.resolver.secrets()).mask_values(schedule.env) if schedule.env else {}
    common = {
        "name": schedule.name,
        "interval": schedule.interval,
        "cron_interval": schedule.cron,
        "env": env,
    }
    if schedule.job:
        job = workspace.project.jobs.get(schedule.job)
        return {**common, "job": {"name": schedule.job, "tasks": job.tasks if job else None}}
    last = last_success(workspace.storage, schedule.name)
    return {
        **common,
        "extractor": schedule.extractor,
        "loader": schedule.loader,
        "transform": schedule.transform,
        "last_successful_run_ended_at": last and last.isoformat(),
        "elt_args": _words(schedule)[1:],
    }


def _edit(app: App, edit: Callable[..., None], name: str, fields: dict[str, str | None]) -> None:
    workspace = app.workspace(use_default_environment=False)
    given = {key: value for key in _KEYS if (value := fields[key]) is not None}
    if not intervals.is_interval(given.get("interval"), options.is_cron):
        raise ConfigurationError(f"'{given['interval']}' is not an interval.", intervals.HINT)
    edit(workspace, name, given)
    if problem := entries.missing_from(workspace.project, given):
        app.warn(problem)
