"""Plugins that misbehave, each a few lines of Python in place of one of a project's stand-ins."""

import signal
import sys
import textwrap
from pathlib import Path

import psutil

from tests.support.processes import is_alive
from tests.support.project import wait_until

PAIR = ("run", "tap-shop", "target-files")
MAPPED = ("run", "tap-shop", "mask", "target-files")

_PRELUDE = """\
#!{python} -IS
import json, os, signal, subprocess, sys, time
from pathlib import Path
sys.path.insert(0, {support!r})
from standins import emit, mapper, option, tap, target

config = option("--config") or {{}}
if "--discover" in sys.argv and {discovers}:
    tap(config)

def note(name, pid=None):
    Path("pids").mkdir(exist_ok=True)
    Path("pids", f"new {{os.getpid()}}").write_text(str(pid or os.getpid()))
    Path("pids", f"new {{os.getpid()}}").rename(Path("pids", name))

def record(number, stream="users", **more):
    emit({{"type": "RECORD", "stream": stream, "record": {{"id": number, **more}}}})

def state(**offsets):
    marks = {{stream: {{"offset": offset}} for stream, offset in offsets.items()}}
    emit({{"type": "STATE", "value": {{"bookmarks": marks}}}})

def say(text):
    sys.stderr.write(text)
    sys.stderr.flush()

def wait_for(name):
    for _ in range(6000):
        if Path(name).exists():
            return
        time.sleep(0.02)

def forever():
    wait_for("never")

def child(name, **options):
    note(name, subprocess.Popen(["sleep", "300"], **options).pid)

"""


def rewrite(project, role, body, *, discovers=True):
    """`role` is tap, mapper, target or util. It notes its process ID, and then runs `body`."""
    support = str(Path(__file__).parent)
    prelude = _PRELUDE.format(python=sys.executable, support=support, discovers=discovers)
    project.write(f"bin/{role}", f"{prelude}note({role!r})\n{textwrap.dedent(body)}\n")


def noted(project, name):
    """Wait for the process that `note` was called for."""
    path = project.root / "pids" / name
    wait_until(path.exists, 60)
    return psutil.Process(int(path.read_text()))


def survivors(project):
    """Live processes that work in the project's folder, as every plugin and descendant does."""
    root = str(project.root.resolve())
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == root and is_alive(p)]


def assert_nothing_survives(project):
    try:
        wait_until(lambda: not survivors(project), 10)
    finally:
        for process in survivors(project):
            process.send_signal(signal.SIGKILL)


def output(project):
    return (project.root / "output.txt").read_text(errors="replace")


def elt_log(project):
    paths = project.root.glob(".meltano/logs/elt/*/*/elt.log")
    return "".join(path.read_bytes().decode() for path in paths)


def flush_within(project, seconds):
    project.target["annotations"] = {"dagster": {"flush_seconds": seconds}}
    project.save()
