"""Print a table, and draw the chart. To add a workload, list it in a module's WORKLOADS."""

import os
import platform
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import examples, in_dagster, postgres, standins, wide_pairs
from benchmarks.chart import bar_chart
from benchmarks.measuring import measure
from tests.support.environment import REPOSITORY

_MODULES = (standins, examples, postgres, in_dagster, wide_pairs)
WORKLOADS = {w.name: w for module in _MODULES for w in module.WORKLOADS}
_HEADERS = ("Workload", "Ours", "Peer", "Ratio", "Goal", "Our memory", "Peer's memory", "Bare pipe")
_CHART = REPOSITORY / "docs/speed.svg"
_MACHINE = (
    f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores, "
    f"Python {platform.python_version()}."
)


def _print_row(*cells):
    click.echo(f"| {' | '.join(cells)} |")


def _play(workload, scale, rounds):
    """Print a workload's row, and tell whether it met its goals."""
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        workload.prepare(Path(folder), scale) as contest,
    ):
        sides = [
            contest.ours,
            contest.peer,
            *contest.others.values(),
            *filter(None, [contest.bare]),
        ]
        measures = measure(sides, rounds or workload.rounds, is_warm=contest.is_warm)
    ours, peer, *rest = measures
    if contest.ours.label and scale == 1:  # A trial at another size leaves the chart as it is.
        _draw(contest.title, sides, measures)

    def speed_goal(ratio, other):
        is_judged = ratio and scale == 1
        return {f"{ratio:g}x": other.seconds / ours.seconds >= ratio} if is_judged else {}

    goals = speed_goal(workload.goal, peer)
    if workload.most_megabytes:
        goals[f"under {workload.most_megabytes} MB"] = ours.megabytes < workload.most_megabytes
    _print_result(contest.title, ours, peer, goals, rest.pop() if contest.bare else None)
    outcomes = list(goals.values())
    for title, other in zip(contest.others, rest, strict=True):
        goals = speed_goal(workload.other_goals.get(title), other)
        _print_result(title, ours, other, goals, None)
        outcomes += goals.values()
    return all(outcomes)


def _draw(title, sides, measures):
    timed = zip(sides, measures, strict=True)
    seconds = {side.label: found.seconds for side, found in timed if side.label}
    note = f"The whole command's time, so shorter is better. {_MACHINE}"
    _CHART.write_text(bar_chart(title, note, seconds), encoding="utf-8")


def _print_result(title, ours, peer, goals, bare):
    ratio = peer.seconds / ours.seconds
    _print_row(
        title,
        *(f"{side.seconds:.2f} s" for side in (ours, peer)),
        f"**{ratio:.{1 if ratio >= 1 else 2}f}x**",
        ", ".join(goal if is_met else f"{goal} (missed)" for goal, is_met in goals.items()),
        *(f"{side.megabytes:.0f} MB" for side in (ours, peer)),
        f"{bare.seconds:.2f} s" if bare else "",
    )


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--scale", type=click.IntRange(1, 20), default=1, help="Times the usual size.")
@click.option(
    "--percent",
    type=click.IntRange(1, 100),
    default=100,
    help="Of the rows, for the workloads on PostgreSQL.",
)
@click.option(
    "--rounds", type=click.IntRange(1), help="Timed runs of each side, in place of 1 to 5."
)
def main(names, scale, percent, rounds):
    """Run each workload, or those named, through us and the peer in turn."""
    click.echo(f"{_MACHINE}\n")
    _print_row(*_HEADERS)
    _print_row("---", *["--:"] * (len(_HEADERS) - 1))
    chosen = names or [name for name, w in WORKLOADS.items() if w.scales or scale == 1]
    scales = {w.name: scale * percent / 100 for w in postgres.WORKLOADS}
    outcomes = [_play(WORKLOADS[name], scales.get(name, scale), rounds) for name in chosen]
    sys.exit(0 if all(outcomes) else "A goal was missed.")


main()
