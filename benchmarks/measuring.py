"""Timing commands in turn. A workload is a context manager that yields a `Contest`."""

import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support.environment import NO_TELEMETRY

_SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class Side:
    """One contender's command.

    `reset` comes before each run, and `check` gets its output and raises unless it worked.
    """

    argv: Sequence[str]
    cwd: Path
    check: Callable[[str], None]
    reset: Callable[[], None] = lambda: None
    own_time: Callable[[str], float] | None = None
    """Reads from the output how long the part that counts took. Otherwise the process counts."""
    label: str | None = None
    """The name of its bar in the chart. A contest is drawn if our side has one."""


@dataclass(frozen=True)
class Contest:
    """The sides of one workload, ready to run."""

    title: str
    ours: Side
    peer: Side
    bare: Side | None = None
    others: Mapping[str, Side] = field(default_factory=dict)
    """Further peers, by the title of a row."""
    is_warm: bool = False
    """Whether each side has already run once."""


@dataclass(frozen=True)
class Workload:
    """A row of the table. `prepare` gets an empty folder and a multiple of the usual size."""

    name: str
    prepare: Callable[[Path, float], AbstractContextManager[Contest]]
    goal: float | None = None
    other_goals: Mapping[str, float] = field(default_factory=dict)
    """By the title of a further peer's row."""
    most_megabytes: int | None = None
    scales: bool = True
    rounds: int = 3
    """Timed runs of each side. One will do where runs are long, or far from their goal."""


@dataclass(frozen=True)
class Measure:
    seconds: float
    megabytes: float


def environment(cwd):
    # With PYTHONDONTWRITEBYTECODE, the plugins that Meltano installs would be compiled on each run.
    own = ("MELTANO_", "DAGSTER_", "DBT_", "PYTHON")
    shell = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    return {**shell, **NO_TELEMETRY, "XDG_STATE_HOME": str(cwd)}


def require(what, found, expected):
    if found != expected:
        raise SystemExit(f"The work was not done: {what} is {found!r:.300}, not {expected!r:.300}.")


def run(argv, cwd):
    """Run a command that is not timed, and return its standard output."""
    result = subprocess.run(argv, cwd=cwd, env=environment(cwd), capture_output=True, text=True)
    require(f"the exit code of {argv}, which said\n{result.stderr[-2000:]}\n", result.returncode, 0)
    return result.stdout


def measure(sides, rounds, *, is_warm):
    """The median of each side's times, after a round that warms caches and is not counted."""
    results = [[] for _ in sides]
    for side in () if is_warm else sides:
        _once(side)
    for _ in range(rounds):
        for side, found in zip(sides, results, strict=True):
            found.append(_once(side))
    return [
        Measure(statistics.median(m.seconds for m in found), max(m.megabytes for m in found))
        for found in results
    ]


def _once(side):
    side.reset()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        started = time.perf_counter()
        process = subprocess.Popen(side.argv, cwd=side.cwd, env=environment(side.cwd), **streams)
        sizes = [0]
        watcher = threading.Thread(target=_watch_memory, args=(process, sizes))
        watcher.start()
        process.wait()
        seconds = time.perf_counter() - started
        watcher.join()
        output.seek(0)
        text = output.read()
    require(f"the exit code of {side.argv}, which said\n{text[-2000:]}\n", process.returncode, 0)
    side.check(text)
    return Measure(side.own_time(text) if side.own_time else seconds, max(sizes) / 1e6)


def _watch_memory(process, sizes):
    """The runner's own memory. What `wait` reports would take in its plugins, and us."""
    with suppress(psutil.Error, OSError):
        watched, status = psutil.Process(process.pid), Path(f"/proc/{process.pid}/status")
        while process.returncode is None:
            # Linux keeps the peak, so nothing between two samples is missed.
            peak = status.read_text().partition("VmHWM:")[2].split() if psutil.LINUX else None
            sizes.append(int(peak[0]) * 1024 if peak else watched.memory_info().rss)
            time.sleep(_SAMPLE_SECONDS)
