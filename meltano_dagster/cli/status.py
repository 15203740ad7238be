"""`status`."""

from __future__ import annotations

import datetime as dt
import textwrap
from collections.abc import Sequence
from typing import Any

import click
import msgspec

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, table, terminal_width
from meltano_dagster.masking.escapes import plain
from meltano_dagster.operations.status import Status, statuses
from meltano_dagster.storage.connection import now

_HEADERS = ("State ID", "Last run", "OK", "Rows", "Oldest", "Verified")
_LEGEND = "Times are ages: of the last run, the last success and the oldest bookmark."
_UNITS = (("y", 365 * 86_400), ("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


@click.command()
@click.argument("pattern", default="*")
@click.option(
    "--check", is_flag=True, help="Exit 1 if anything needs attention, or PATTERN matches nothing."
)
@options.text_or_json
@options.database_uri
@pass_app
def status(app: App, /, pattern: str, check: bool, output_format: str) -> None:
    """Show how each state ID stands, and what needs attention.

    It reads only what is stored. PATTERN is a glob of state IDs, such as 'prod:*'. In JSON,
    `outcome` is `succeeded`, `failed` or `running`, or `never-run` for a state that was only set.
    """
    found = statuses(app.workspace().storage, pattern)
    is_unmatched = pattern != "*" and not found
    if output_format == "json":
        print_json([_as_json(each) for each in found])
    elif found:
        click.echo(_overview(found))
        for each in found:
            _print_problems(each)
    else:
        click.echo(f"No state ID matches '{pattern}'." if is_unmatched else "Nothing has run yet.")
    if check and (is_unmatched or any(each.problems for each in found)):
        click.get_current_context().exit(1)


def _overview(found: Sequence[Status]) -> str:
    """A line for each state ID or, in a terminal that is too narrow for that, two."""
    rows = [_cells(each) for each in found]
    lines = table(_HEADERS, rows, title=None).splitlines()
    width = terminal_width()
    if width and max(len(click.unstyle(line)) for line in lines) > width:
        header, *facts = table(_HEADERS[1:], [row[1:] for row in rows], title=None).splitlines()
        lines = [
            f"  {header}",
            *(f"{plain(row[0])}\n  {line}" for row, line in zip(rows, facts, strict=True)),
        ]
    return "\n".join([*lines, click.style(_LEGEND, dim=True)])


def _cells(status: Status) -> list[str]:
    run, last_run, rows = status.last_run, "never", "-"
    if run:
        last_run = f"{'ok' if run.outcome == 'succeeded' else run.outcome} {_age(run.time)}"
        rows = "-" if run.rows is None else f"{run.rows:,}"
    ages = (_age(status.last_success), _age(status.oldest_bookmark))
    return [status.state_id, last_run, ages[0], rows, ages[1], _verified(status)]


def _verified(status: Status) -> str:
    passed, total = sum(status.verified.values()), len(status.verified)
    if not total:
        return "-"
    return {0: "no", total: "yes"}.get(passed, f"{passed} of {total}")


def _age(time: dt.datetime | None) -> str:
    if time is None:
        return "-"
    seconds = (now() - time).total_seconds()
    if seconds < -60:
        return "ahead"
    # 90m says more than 1h.
    unit, length = next((each for each in _UNITS if seconds >= 2 * each[1]), _UNITS[-1])
    return f"{max(int(seconds // length), 0)}{unit}"


def _print_problems(status: Status) -> None:
    if status.problems:
        click.echo(click.style(f"\n{plain(status.state_id)} needs attention:", bold=True))
    for problem in status.problems:
        for line in plain(str(problem)).splitlines():
            click.echo(_wrapped(f"  {line}"))


def _wrapped(line: str) -> str:
    """A line broken between words to fit a terminal, unless it has a command to be copied."""
    width = terminal_width()
    if not width or "`meltano-dagster " in line:
        return line
    indent = " " * (len(line) - len(line.lstrip()) + 2)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _as_json(status: Status) -> dict[str, Any]:
    run = status.last_run
    return {
        "state_id": status.state_id,
        "outcome": run.outcome if run else "never-run",
        "run_id": run and run.run_id,
        "last_run": _iso(run.time if run else None),
        "last_success": _iso(status.last_success),
        "rows": run and run.rows,
        "oldest_bookmark": _iso(status.oldest_bookmark),
        "verified": all(status.verified.values()) if status.verified else None,
        "problems": msgspec.to_builtins(status.problems),
    }


def _iso(time: dt.datetime | None) -> str | None:
    return time.isoformat(timespec="seconds") if time else None
