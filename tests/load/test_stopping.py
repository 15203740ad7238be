"""A run that is stopped or killed saves what it can, and leaves nothing behind."""

import os
import signal

import pytest

from tests.support.project import wait_until
from tests.support.unruly import (
    PAIR,
    assert_nothing_survives,
    flush_within,
    noted,
    output,
    rewrite,
)

FAMILY = """
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
child("plain")
child("without variables", env={"PATH": os.defpath}, **quiet)
child("own session", start_new_session=True, **quiet)
subprocess.run(["sh", "-c", "sleep 300 &"], start_new_session=True, **quiet)
"""
BATCHING_LOADER = """
lines = sys.stdin.readlines()
time.sleep(0.3)
sys.stdin = iter(lines)
target(config)
"""


@pytest.fixture
def private(tmp_path):
    """The temporary folder of a run."""
    (tmp_path / "tmp").mkdir()
    return tmp_path / "tmp"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, None])
def test_a_stop_lets_the_loader_flush_and_ends_every_descendant(project, private, number):
    rewrite(project, "tap", f"{FAMILY}record(1); state(users=1); note('sent'); forever()")
    rewrite(project, "target", BATCHING_LOADER)
    timeout = () if number else ("--timeout", "4")
    with project.started(*PAIR, *timeout, env={"TMPDIR": str(private)}) as run:
        noted(project, "sent")
        if number:
            os.killpg(run.pid, number)  # As a terminal does.
        assert run.wait(30) == (128 + number if number else 1)
    assert "The run was stopped by" in output(project)
    assert output(project).count("Stopping. The loader 'target-files' has up to 20 s") == 1
    assert (project.rows("users"), project.bookmarks()) == ([{"id": 1}], {"users": 1})
    assert_nothing_survives(project)
    assert not list(private.iterdir())


def test_plugins_that_ignore_a_stop_are_killed_after_the_last_state_is_taken(project):
    deaf = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
    rewrite(project, "tap", f"{deaf}state(users=1); forever()")
    rewrite(project, "target", f"{deaf}emit(json.loads(input())['value']); note('got'); forever()")
    flush_within(project, 1)
    with project.started(*PAIR) as run:
        noted(project, "got")
        run.terminate()
        assert run.wait(30) == 143
    assert "'target-files' did not finish within `flush_seconds` (1)" in output(project)
    assert project.bookmarks() == {"users": 1}
    assert_nothing_survives(project)


def test_a_tap_that_is_stopped_sends_its_last_state_but_no_half_line(project):
    body = """
    def leave(*_):
        state(users=7)
        os.write(1, b'{"type": "RECORD", "stream": "users", "rec')
        os._exit(0)
    signal.signal(signal.SIGTERM, leave)
    note("ready")
    forever()
    """
    rewrite(project, "tap", body)
    with project.started(*PAIR) as run:
        noted(project, "ready")
        run.terminate()
        assert run.wait(30) == 143
    assert "JSONDecodeError" not in output(project)
    assert project.bookmarks() == {"users": 7}


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_runner_leaves_nothing_and_the_next_run_resumes(project, private, kill):
    rewrite(project, "tap", f"{FAMILY}tap(config)")
    project.tap["config"].update(hold="release", hold_after="users")
    with project.save().started(*PAIR, env={"TMPDIR": str(private)}) as run:
        wait_until(lambda: project.bookmarks() == {"users": 3}, 30)
        assert list(private.rglob("config.json"))
        kill(run.pid, signal.SIGKILL)
    assert_nothing_survives(project)
    assert not list(private.iterdir())

    project.write("release", "")
    project.cli(*PAIR)
    assert (len(project.rows("users")), len(project.rows("orders"))) == (3, 5)


def test_files_of_a_run_that_died_with_its_guard_go_with_the_next_run(project, private):
    project.tap["config"]["hold"] = "release"
    rewrite(project, "tap", "tap(config)")
    with project.save().started(*PAIR, env={"TMPDIR": str(private)}) as run:
        family = noted(project, "tap").parent().children()
        run.send_signal(signal.SIGSTOP)
        for process in [*family, run]:
            process.kill()
    assert list(private.rglob("config.json"))
    project.write("release", "")
    project.cli(*PAIR, env={"TMPDIR": str(private)})
    assert not list(private.iterdir())


def test_a_second_ctrl_c_ends_everything_at_once(project):
    rewrite(project, "tap", "forever()")
    rewrite(project, "target", "sys.stdin.read(); note('flushing'); forever()")
    with project.started(*PAIR) as run:
        noted(project, "tap")
        run.send_signal(signal.SIGINT)
        noted(project, "flushing")
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == -signal.SIGINT
    assert_nothing_survives(project)


@pytest.mark.parametrize(
    ("role", "arguments"),
    [("tap", PAIR), ("util", ("run", "tool:one")), ("util", ("invoke", "tool"))],
    ids=["discovery", "command", "invoke"],
)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_other_processes_end_with_the_runner_too(project, role, arguments, number):
    rewrite(project, role, f"{FAMILY}note('ready'); forever()", discovers=False)
    with project.started(*arguments) as run:
        noted(project, "ready")
        run.send_signal(number)
        assert run.wait(30) != 0
    assert_nothing_survives(project)


def test_what_a_command_starts_serves_the_rest_of_the_run_and_no_longer(project):
    rewrite(project, "util", "child('tunnel', stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)")
    rewrite(project, "tap", "wait_for('go')")
    with project.started("run", "tool:one", *PAIR[1:]) as run:
        noted(project, "tap")
        assert noted(project, "tunnel").status() == "sleeping"
        project.write("go", "")
        assert run.wait(30) == 0
    assert_nothing_survives(project)
