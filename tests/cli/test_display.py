"""What a run shows on a terminal and on a pipe."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from tests.support.environment import CLI
from tests.support.unruly import PAIR, elt_log, noted, rewrite

GAUDY = r"say('\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m alert\r\n')"


def on_a_terminal(project, awaited, *flags):
    """All that a run shows. The file `go` is made once it has shown `awaited`."""
    screen, terminal = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen([CLI, *PAIR, *flags], cwd=project.root, env=env, stderr=terminal) as run:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Linux's way to say that the terminal has closed.
            while data := os.read(screen, 4096):
                shown += data
                if awaited in shown:
                    project.write("go", "")
    os.close(screen)
    assert run.returncode == 0
    return shown


@pytest.mark.parametrize("log_format", ["colored", "json"])
def test_no_escape_sequence_reaches_a_pipe_or_the_log(project, log_format):
    rewrite(project, "tap", f"{GAUDY}; sys.exit(1)")
    stderr = project.cli(f"--log-format={log_format}", *PAIR, ok=False).stderr
    if log_format == "json":
        stderr = "\n".join(json.loads(line)["event"] for line in stderr.splitlines())
    for text in (stderr, elt_log(project)):
        assert text.count("red alert\n") == 2
        assert not {"\x1b", "\x07", "\r"} & set(text)


def test_a_terminal_shows_rows_as_they_pass_and_only_colours_from_plugins(project):
    rewrite(project, "tap", f"record(1); record(2); time.sleep(0.5); {GAUDY}; wait_for('go')")
    shown = on_a_terminal(project, b"tap-shop target-files: 2 rows")
    assert b"tap-shop target-files: 2 rows" in shown
    assert b"| \x1b[31mred\x1b[0m alert" in shown
    assert b"title" not in shown


@pytest.mark.parametrize("source", ["the catalog", "the last run"])
def test_a_terminal_shows_an_estimate_from(project, source):
    project.source(users=40)
    if source == "the catalog":
        project.tap["metadata"] = {"users": {"row-count": 40}}
        project.save()
    else:
        project.cli(*PAIR)
    rewrite(project, "tap", "record(1); record(2); wait_for('go')")
    assert b"users  2 of about 40 rows" in on_a_terminal(project, b"2 rows", "--full-refresh")


def test_a_load_outlives_the_reader_of_its_log(project):
    rewrite(project, "tap", "wait_for('go'); say('still here\\n'); time.sleep(0.3); tap(config)")
    with subprocess.Popen([CLI, *PAIR], cwd=project.root, stderr=subprocess.PIPE) as run:
        noted(project, "tap")
        run.stderr.close()
        project.write("go", "")
    assert run.returncode == 0
    assert project.bookmarks() == {"users": 3, "orders": 5}
