"""Whichever process dies first, and however, the run ends and blames that one."""

import re
from pathlib import Path

import pytest

from tests.support.unruly import (
    MAPPED,
    PAIR,
    assert_nothing_survives,
    elt_log,
    flush_within,
    rewrite,
)

NAMES = {"tap": "tap-shop", "mapper": "mapper", "target": "target-files"}
FLOOD = "while True: record(1, filler='x' * 10_000)"
DEATHS = {
    "os._exit(3)": "failed with exit code 3",
    "os.kill(os.getpid(), signal.SIGKILL)": "was killed by SIGKILL",
    "os.kill(os.getpid(), signal.SIGTERM)": "was killed by SIGTERM",
    "os._exit(0)": "exited before it had read all of its input",
}


@pytest.mark.parametrize(
    ("role", "death", "others"),
    [
        (role, death, others)
        for role in NAMES
        for death in DEATHS
        for others in ("busy", "idle")
        if (role, death) != ("tap", "os._exit(0)") and (role, others) != ("tap", "idle")
    ],
)
def test_the_error_names_the_first_to_die(project, role, death, others):
    project.add_mappings(mask={"users": {}})
    rewrite(project, "tap", FLOOD if others == "busy" else "record(1); forever()")
    work = "record(1)" if role == "tap" else "input()"
    half_line = """os.write(1, b'{"type": "REC')""" if role != "target" else ""
    if death == "os._exit(0)":
        half_line = ""
    rewrite(project, role, f"{work}\n{half_line}\nsay('first\\nlast words')\n{death}")

    stderr = project.cli(*MAPPED, ok=False, timeout=30).stderr
    error = stderr[stderr.index("Error: ") :]
    code = re.match(r"Error: \[(mapper|plugin)-failed\]", error)[0]
    assert error.startswith(f"{code} '{NAMES[role]}' {DEATHS[death]}")
    if role == "mapper":  # It may have quoted a row.
        assert "last words" not in stderr + elt_log(project)
    else:
        assert "\n    first\n    last words\n" in error
        assert "last words" in Path(re.search(r"is in (.*elt\.log)", error)[1]).read_text()
    assert "pipe" not in error.partition("Its whole output")[0].lower()
    assert_nothing_survives(project)


def test_what_was_sent_before_a_tap_failed_is_loaded_and_saved(project):
    project.tap["config"]["fail_in"] = "orders"
    assert "the source broke in orders" in project.save().cli(*PAIR, ok=False).stderr
    assert project.bookmarks() == {"users": 3, "orders": 1}


def test_a_loader_that_fails_after_its_input_ended_fails_the_run(project):
    rewrite(project, "target", "target(config); os.write(1, b'disk full'); os._exit(2)")
    assert "last lines:\n    disk full" in project.cli(*PAIR, ok=False).stderr


def test_a_loader_that_hangs_after_the_tap_died_is_stopped(project):
    rewrite(project, "tap", "sys.exit(3)")
    rewrite(project, "target", "forever()")
    flush_within(project, 1)
    assert (
        "Error: [plugin-failed] 'tap-shop' failed"
        in project.cli(*PAIR, ok=False, timeout=30).stderr
    )


def test_the_tap_is_not_started_if_the_loader_cannot_be(project):
    (project.root / "bin/target").unlink()
    assert "'target-files' cannot be started" in project.cli(*PAIR, ok=False).stderr
    assert not project.tap_calls()


@pytest.mark.parametrize("role", NAMES)
def test_a_descendant_that_keeps_the_pipes_open_does_not_hold_up_the_run(project, role):
    project.add_mappings(mask={"users": {}})
    chatter = "trap '' PIPE; for n in $(seq 600); do echo tick >&2; sleep 0.1; done"
    body = f"subprocess.Popen(['sh', '-c', {chatter!r}], start_new_session=True); {role}(config)"
    rewrite(project, role, body)
    assert "held its output open" in project.cli(*MAPPED, timeout=30).stderr
    assert project.bookmarks() == {"users": 3, "orders": 5}
    assert_nothing_survives(project)


def test_records_that_come_through_a_descendant_after_the_tap_ended_arrive(project):
    rewrite(project, "tap", "if not os.fork():\n for n in range(6): time.sleep(0.5); record(n)")
    project.cli(*PAIR)
    assert len(project.rows("users")) == 6


SLOW_FILTER = """
script = 'read -r line; echo "$line"; touch passed; sleep 3; cat'
os.dup2(subprocess.Popen(['sh', '-c', script], stdin=subprocess.PIPE).stdin.fileno(), 1)
record(0); record(1); wait_for('passed')
"""
LEFT_BEHIND = {
    "has sent nothing yet": "if not os.fork(): time.sleep(3); record(0); record(1)",
    "has begun": "if not os.fork(): time.sleep(0.5); record(0); time.sleep(3); record(1)",
    "is a filter": SLOW_FILTER,
}


@pytest.mark.parametrize("body", LEFT_BEHIND.values(), ids=LEFT_BEHIND)
def test_a_descendant_that_sends_the_records_may_pause(project, body):
    rewrite(project, "tap", body)
    assert "held its output open" not in project.cli(*PAIR).stderr
    assert len(project.rows("users")) == 2


def test_a_descendant_that_sends_the_records_and_falls_silent_fails_the_run(project):
    rewrite(project, "tap", "if not os.fork(): time.sleep(0.5); record(0); forever()")
    flush_within(project, 3)
    assert "may have had more to send" in project.cli(*PAIR, ok=False, timeout=30).stderr
    assert len(project.rows("users")) == 1
    assert_nothing_survives(project)


def test_a_dead_wrappers_child_is_asked_to_stop(project):
    body = """
    def leave(*_):
        state(users=9)
        os._exit(0)
    signal.signal(signal.SIGTERM, leave)
    if os.fork():
        time.sleep(0.2)
        os._exit(3)
    forever()
    """
    rewrite(project, "tap", body)
    assert "exit code 3" in project.cli(*PAIR, ok=False, timeout=30).stderr
    assert project.bookmarks() == {"users": 9}


def test_blank_lines_do_not_crowd_the_cause_out_of_the_last_lines(project):
    project.write("bin/tap", "#!/bin/sh\nprintf 'the cause%sgiving up' >&2\nexit 1\n" % ("\n" * 40))

    said = project.save().cli(*PAIR, ok=False).stderr

    assert "last lines:\n    the cause\n    giving up" in said


def test_a_loader_that_is_slow_to_take_a_large_record_raises_no_alarm(project):
    rewrite(project, "tap", "record(1, filler='x' * 1_100_000)")
    rewrite(project, "target", "time.sleep(3); target(config)")
    assert "held its output open" not in project.cli(*PAIR, timeout=30).stderr
    assert len(project.rows("users")) == 1
