"""A loader that replaces its tables never commits a part of the rows."""

import os
import signal

import pytest

from tests.support.unruly import MAPPED, PAIR, assert_nothing_survives, noted, output, rewrite

# As the SDK's loaders do, it also commits on SIGTERM.
REPLACING = """
rows = []
def commit(*_):
    Path("table").write_text(str(len(rows)))
    os._exit(0)
signal.signal(signal.SIGTERM, commit)
for line in sys.stdin:
    rows.append(line)
    note("reading")
commit()
"""
WRAPPED = f"if os.fork():\n    os.wait()\n    os._exit(0)\nos.setsid()\n{REPLACING}"


@pytest.fixture
def project(project):
    project.target["config"]["load_method"] = "overwrite"
    project.add_mappings(mask={"users": {}}).write("table", "1000")
    rewrite(project, "target", REPLACING)
    return project


@pytest.mark.parametrize("words", [PAIR, MAPPED], ids=["direct", "mapped"])
def test_a_whole_load_replaces_the_table(project, words):
    rewrite(project, "tap", "record(1); record(2)")
    project.cli(*words, timeout=60)
    assert project.lines("table") == ["2"]


@pytest.mark.parametrize("loader", [REPLACING, WRAPPED], ids=["plain", "in its own session"])
@pytest.mark.parametrize("words", [PAIR, MAPPED], ids=["direct", "mapped"])
def test_a_tap_that_fails_leaves_the_table_alone(project, words, loader):
    rewrite(project, "tap", "record(1); wait_for('pids/reading'); sys.exit(3)")
    rewrite(project, "target", loader)
    said = project.cli(*words, ok=False, timeout=60).stderr
    assert "Error: [plugin-failed] 'tap-shop' failed with exit code 3" in said
    assert "ended before it could commit" in said
    assert "flush_seconds" not in said
    assert_nothing_survives(project)
    assert project.lines("table") == ["1000"]


def test_a_mapper_that_fails_after_closing_its_output_leaves_the_table_alone(project):
    rewrite(project, "tap", "record(1)")
    body = "mapper(config); os.close(1); wait_for('pids/reading'); time.sleep(0.3); os._exit(3)"
    rewrite(project, "mapper", body)
    said = project.cli(*MAPPED, ok=False, timeout=60).stderr
    assert "Error: [mapper-failed] 'mapper' failed" in said
    assert project.lines("table") == ["1000"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_stopped_or_killed_leaves_the_table_alone(project, number):
    polite = "signal.signal(signal.SIGTERM, lambda *_: os._exit(0))"
    rewrite(project, "tap", f"{polite}; record(1); forever()")
    with project.started(*MAPPED) as run:
        noted(project, "reading")
        os.killpg(run.pid, number)
        assert run.wait(30) != 0
    assert_nothing_survives(project)
    assert project.lines("table") == ["1000"]
    assert "to load what it was sent" not in output(project)


def test_a_stop_after_the_whole_input_lets_the_commit_finish(project):
    rewrite(project, "tap", "record(1)")
    body = "sys.stdin.read(); note('committing'); wait_for('go'); Path('table').write_text('1')"
    rewrite(project, "target", body)
    with project.started(*PAIR) as run:
        noted(project, "committing")
        run.terminate()
        project.write("go", "")
        run.wait(30)
    assert project.lines("table") == ["1"]
