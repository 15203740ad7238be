"""The `logs` command, which lists runs and shows what they logged."""

from __future__ import annotations

from collections import deque
from typing import Any
from uuid import UUID

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.runtime.logs import logs_directory, logs_of_run
from meltano_dagster.storage.runs import RunSummary


@click.group()
def logs() -> None:
    """List runs, and show their logs, which are under `.meltano/logs/elt`."""


@logs.command("list")
@options.limit("-l", default=10, of="runs")
@options.text_or_json
@options.database_uri
@pass_app
def list_(app: App, limit: int, output_format: str) -> None:
    """List the latest runs, Meltano's among them."""
    runs = [_as_json(run) for run in app.workspace().storage.runs.summaries(limit)]
    if output_format == "json":
        print_json({"runs": runs, "total": len(runs)})
        return
    rows = [
        [r["log_id"], r["job_name"], r["state"], r["started_at"][:19], r["trigger"]] for r in runs
    ]
    print_table(["Log ID", "State ID", "Outcome", "Started (UTC)", "Trigger"], rows)


@logs.command()
@click.argument("log_id", type=click.UUID)
@click.option("--tail", "-n", type=click.IntRange(min=1), help="Only the last so many lines.")
@options.text_or_json
@options.database_uri
@pass_app
def show(app: App, log_id: UUID, tail: int | None, output_format: str) -> None:
    """Show a run's log."""
    workspace = app.workspace()
    runs = workspace.storage.runs.with_run_id(log_id)
    paths = logs_of_run(workspace.directory, str(log_id))
    if not paths:
        raise ConfigurationError(
            f"The run {log_id} has no log here." if runs else f"There is no run {log_id}.",
            "A log stays on the machine that ran it, for `retention.days`."
            if runs
            else "`meltano-dagster logs list` lists them.",
        )
    if output_format == "json" and runs:
        last = [run for run in runs if run.state_id == runs[-1].state_id]
        print_json(_as_json(RunSummary.of(last)))
    for path in paths:
        with path.open(encoding="utf-8", errors="replace") as file:
            for line in deque(file, maxlen=tail) if tail else file:
                click.echo(line, nl=False)


@logs.command("dir")
@pass_app
def directory(app: App) -> None:
    """Print the folder that holds the logs."""
    click.echo(logs_directory(app.workspace().directory))


def _as_json(run: RunSummary) -> dict[str, Any]:
    return {
        "log_id": str(run.run_id),
        "job_name": run.state_id,
        "state": str(run.state),
        "started_at": run.started_at.isoformat(),
        "ended_at": run.ended_at and run.ended_at.isoformat(),
        "duration_seconds": run.ended_at and (run.ended_at - run.started_at).total_seconds(),
        "trigger": run.trigger,
    }
