"""Print a Markdown table of the workloads. To add one, list it in a module's WORKLOADS."""

import os
import platform
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import examples, in_dagster, standins
from benchmarks.measuring import measure

WORKLOADS = {w.name: w for module in (standins, examples, in_dagster) for w in module.WORKLOADS}
_HEADERS = ("Workload", "Ours", "Peer", "Ratio", "Goal", "Our memory", "Peer's memory", "Bare pipe")


def _print_row(*cells):
    click.echo(f"| {' | '.join(cells)} |")


def _play(workload, scale, rounds):
    """Print a workload's row, and tell whether it met its goals."""
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        workload.prepare(Path(folder), scale) as contest,
    ):
        sides = [side for side in (contest.ours, contest.peer, contest.bare) if side]
        ours, peer, *bare = measure(sides, rounds)
    ratio, goals = peer.seconds / ours.seconds, {}
    if workload.goal and scale == 1:
        goals[f"{workload.goal:g}x"] = ratio >= workload.goal
    if workload.most_megabytes:
        goals[f"under {workload.most_megabytes} MB"] = ours.megabytes < workload.most_megabytes
    _print_row(
        contest.title,
        *(f"{side.seconds:.2f} s" for side in (ours, peer)),
        f"**{ratio:.{1 if ratio >= 1 else 2}f}x**",
        ", ".join(goal if is_met else f"{goal} (missed)" for goal, is_met in goals.items()),
        *(f"{side.megabytes:.0f} MB" for side in (ours, peer)),
        f"{bare[0].seconds:.2f} s" if bare else "",
    )
    return all(goals.values())


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--scale", type=click.IntRange(1, 20), default=1, help="Times the usual size.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Timed runs of each side.")
def main(names, scale, rounds):
    """Run each workload, or those named, through us and the peer in turn."""
    click.echo(
        f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}; the median of {rounds}.\n"
    )
    _print_row(*_HEADERS)
    _print_row("---", *["--:"] * (len(_HEADERS) - 1))
    chosen = names or [name for name, w in WORKLOADS.items() if w.scales or scale == 1]
    outcomes = [_play(WORKLOADS[name], scale, rounds) for name in chosen]
    sys.exit(0 if all(outcomes) else "A goal was missed.")


main()
