"""The command `check`, and its report as text or JSON."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json
from meltano_dagster.errors import MeltanoDagsterError, RunCancelledError
from meltano_dagster.operations.check.findings import LEVELS, Finding
from meltano_dagster.operations.check.preflight import check_project

FORMAT = 1
_COLOURS = {"error": "red", "warning": "yellow", "note": "blue"}


@click.command()
@options.text_or_json
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option(
    "--discover/--no-discover",
    default=True,
    help="Whether to ask installed extractors for their catalogs. Without, no plugin is started "
    "and no state is read.",
)
@options.database_uri
@pass_app
def check(app: App, output_format: str, strict: bool, discover: bool) -> None:
    """Report all that is wrong with the project, and exit 1 on an error. It changes nothing.

    A second code, or code_in_runs in JSON, is the one that a run shows for the same problem.
    """
    app.installs = False
    try:
        workspace = app.workspace(warn=False)
        if workspace.resolver.settings["cli.log_level"] != "debug":
            app.reporter.configure("error", None)  # Its warnings would repeat the findings.
        with app.run_context(workspace) as context:
            findings = check_project(context, options.is_cron, discover=discover)
    except RunCancelledError:
        raise
    except MeltanoDagsterError as error:
        findings = [Finding("error", "unreadable", error.problem)]
    failing = ("error", "warning") if strict else ("error",)
    passes = not any(finding.level in failing for finding in findings)
    by_level = {
        level: [_record(finding, app.cwd) for finding in findings if finding.level == level]
        for level in LEVELS
    }
    if output_format == "json":
        print_json({"format": FORMAT, "ok": passes, **{f"{k}s": v for k, v in by_level.items()}})
    else:
        for level, records in by_level.items():
            _print(level, records)
        counts = [(len(by_level[level]), level) for level in ("error", "warning")]
        click.echo(", ".join(f"{n} {level}{'s' * (n != 1)}" for n, level in counts) + ".")
    click.get_current_context().exit(0 if passes else 1)


def _record(finding: Finding, cwd: Path) -> dict[str, Any]:
    location = finding.problem.location
    return {
        "code": finding.code,
        "code_in_runs": finding.code_in_runs,
        "file": location and os.path.relpath(location.path, cwd),
        "line": location and location.line,
        "message": finding.problem.message,
        "hint": finding.problem.hint,
    }


def _print(level: str, records: Sequence[dict[str, Any]]) -> None:
    hints = {None}
    for record in records:
        place = "".join(f"{record[key]}:" for key in ("file", "line") if record[key])
        label = click.style(f"{level}:", fg=_COLOURS[level], bold=True)
        codes = ", ".join(filter(None, [record["code"], record["code_in_runs"]]))
        click.echo(f"{place} {label} {record['message']} [{codes}]".lstrip())
        if record["hint"] not in hints:  # Advice that was given above is not repeated.
            hints.add(record["hint"])
            click.echo(f"    {record['hint']}")
    if records:
        click.echo()
