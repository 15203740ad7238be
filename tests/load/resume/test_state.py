"""What a run saves, and what it never loses."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.project import STATE_ID, wait_until
from tests.support.unruly import MAPPED, PAIR, output, rewrite


def stored(project):
    return json.loads(project.inline("state", "get", STATE_ID)).get("singer_state")


def test_only_what_the_loader_confirmed_is_saved_and_the_rest_is_warned_of(project):
    rewrite(project, "tap", "state(users=1); state(users=2)")
    rewrite(project, "target", "emit(json.loads(sys.stdin.readlines()[0])['value'])")
    assert "never confirmed the last state" in project.cli(*PAIR).stderr
    assert project.bookmarks() == {"users": 1}


def test_a_confirmed_last_state_gives_no_warning(project):
    assert "warning" not in project.cli(*PAIR).stderr


def test_states_that_a_mapper_swallows_are_warned_of(project):
    project.add_mappings(mask={"users": {}})
    rewrite(project, "mapper", "sys.stdout.writelines(l for l in sys.stdin if 'STATE' not in l)")
    assert "never confirmed the last state" in project.cli(*MAPPED).stderr


def test_loader_output_that_is_no_state_is_logged(project):
    lines = [
        *("done", "42", "{}", "null", "[1]", '{"rows": 3}'),
        '{"timestamp": "2099", "level": "info"}',
        '{"event": "received", "bookmarks": {"users": 99}}',
    ]
    rewrite(project, "tap", "emit({'type': 'STATE', 'value': {'timestamp': '2020'}})")
    rewrite(project, "target", f"target(config); print(*{lines!r}, sep='\\n')")
    stderr = project.cli(*PAIR).stderr
    assert stored(project) == {"timestamp": "2020"}
    assert all(f"target-files | {line}\n" in stderr for line in lines)


def test_state_is_saved_while_the_run_goes_on(project):
    project.tap["config"].update(hold="release", hold_after="users")
    with project.save().started(*PAIR) as run:
        wait_until(lambda: project.bookmarks() == {"users": 3}, 30)
        assert run.poll() is None


@pytest.mark.parametrize(
    ("ending", "arguments"),
    [
        ("sys.exit(1)", PAIR),
        ("", ("el", *PAIR[1:], "--state-id", STATE_ID, "--select", "users", "--full-refresh")),
        ("", ("el", *PAIR[1:], "--state-id", STATE_ID, "--select", "users")),
    ],
    ids=["failure", "refresh of a subset", "subset"],
)
def test_a_partial_run_removes_no_other_bookmark(project, ending, arguments):
    project.cli(*PAIR)
    rewrite(project, "tap", f"state(users=4); {ending}")
    result = project.cli(*arguments, ok=not ending)
    assert project.bookmarks() == {"users": 4, "orders": 5}
    assert '{"offset": 4}' in result.stderr


def test_a_full_refresh_forgets_the_bookmark_of_each_stream_that_it_covers(project):
    project.cli(*PAIR)
    rewrite(project, "tap", "state(users=4)")
    project.cli(*PAIR, "--full-refresh")
    assert project.bookmarks() == {"users": 4}


def test_a_whole_run_replaces_the_state(project):
    project.cli(*PAIR)
    rewrite(project, "tap", "state(users=4)")
    project.cli(*PAIR)
    assert project.bookmarks() == {"users": 4}


@pytest.mark.parametrize("then", ["forever()", ""], ids=["during the run", "at its end"])
def test_a_run_whose_state_cannot_be_saved_fails(project, then):
    folder = project.root / "states"
    project.save(state_backend={"uri": folder.as_uri()})
    rewrite(project, "tap", f"Path('began').touch(); wait_for('go'); state(users=1); {then}")
    with project.started(*PAIR) as run:
        wait_until((project.root / "began").exists)
        shutil.rmtree(folder)
        folder.touch()
        project.write("go", "")
        assert run.wait(30) == 1
    assert STATE_ID in output(project)
    assert "Traceback" not in output(project)


@pytest.mark.parametrize("depth", [150, 900])
def test_a_state_that_is_nested_too_deeply_fails_the_run(project, depth):
    value = '{"bookmarks":' * depth + "1" + "}" * depth
    rewrite(project, "tap", f"""print('{{"type": "STATE", "value": {value}}}\\n' * 2, end='')""")
    assert "nested" in project.cli(*PAIR, ok=False).stderr


def test_a_last_state_that_is_not_utf8_is_only_unconfirmed(project):
    rewrite(project, "tap", """os.write(1, b'{"type": "STATE", "value": {"at": "\\xff"}}\\n')""")
    rewrite(project, "target", "sys.stdin.buffer.read()")
    assert "never confirmed" in project.cli(*PAIR).stderr


def test_damaged_state_stops_the_run_until_it_is_rolled_back(project):
    project.cli(*PAIR)
    with closing(sqlite3.connect(project.root / ".meltano/meltano.db")) as database, database:
        database.execute("UPDATE state SET completed_state = '{\"singer_st'")
    assert STATE_ID in project.cli(*PAIR, ok=False).stderr
    assert len(project.tap_calls()) == 1
    project.cli("state", "rollback", "--force", STATE_ID)
    project.cli(*PAIR)
    assert len(project.rows("users")) == 3


def test_state_that_the_tap_cannot_take_is_warned_of(project):
    project.cli(*PAIR)
    project.tap["capabilities"].remove("state")
    assert "does not declare the `state`" in project.save().cli(*PAIR).stderr
    assert project.tap_calls()[-1]["state"] is None


def test_history_shows_each_run_and_rollback_resumes_from_an_earlier_one(project):
    for users in (1, 2, 3):
        project.source(users=users)
        project.cli(*PAIR)
    history = json.loads(project.cli("state", "history", "--format=json", STATE_ID).stdout)
    assert [entry["state"]["bookmarks"]["users"]["offset"] for entry in history] == [3, 2, 1]
    project.cli("state", "rollback", "--force", STATE_ID, history[-1]["run_id"])
    project.cli(*PAIR)
    assert [row["id"] for row in project.rows("users")] == [1, 2, 3, 2, 3]
