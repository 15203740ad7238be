"""`status` tells how each state ID stands, from what is stored."""

import datetime as dt
import json
import shlex
import signal
import sqlite3

import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import materialize
from tests.support.personal_data import set_source, stream, users
from tests.support.project import STATE_ID, wait_until
from tests.support.terminal import in_terminal

RUN = ("run", "tap-shop", "target-files")


def statuses(project, *arguments):
    found = json.loads(project.cli("status", "--format=json", *arguments).stdout)
    return {each["state_id"]: each for each in found}


def codes(project, state_id=STATE_ID):
    """The codes of what needs attention, on which `--check` must agree."""
    found = [problem["code"] for problem in statuses(project)[state_id]["problems"]]
    assert project.cli("status", "--check", state_id, ok=None).returncode == bool(found)
    return found


def run_the_remedy(project, state_id=STATE_ID):
    [problem] = statuses(project)[state_id]["problems"]
    project.cli(*shlex.split(problem["remedy"].split("`meltano-dagster ")[1].split("`")[0]))


def test_before_any_run_it_creates_nothing(project):
    assert project.cli("status", "--check").stdout == "Nothing has run yet.\n"
    assert "No state ID" in project.cli("status", "--check", "prdo:*", ok=False).stdout
    assert statuses(project) == {}
    assert not list(project.root.glob(".meltano/*.db"))


def test_it_has_a_line_for_each_state_id_and_starts_no_plugin(project):
    project.cli(*RUN)
    project.cli(*RUN, "--state-id-suffix=b")
    project.cli("el", *RUN[1:])
    (project.root / "bin/tap").unlink()

    found = statuses(project)
    assert list(found) == [STATE_ID, f"{STATE_ID}:b"]
    own = found[STATE_ID]
    assert (own["outcome"], own["rows"], own["verified"]) == ("succeeded", 8, False)
    assert own["last_success"] == own["last_run"]
    assert list(statuses(project, "*:b")) == [f"{STATE_ID}:b"]
    _, first, second, _ = project.cli("status", "--check").stdout.splitlines()
    assert (first.split()[:2], second.split()[:2]) == ([STATE_ID, "ok"], [f"{STATE_ID}:b", "ok"])


def test_a_failure_keeps_the_last_success_and_is_settled_by_its_own_streams(project):
    project.cli(*RUN)
    succeeded = statuses(project)[STATE_ID]["last_success"]
    project.source(users=3, orders=9)
    project.tap["config"]["fail_in"] = "orders"
    for _ in range(2):
        project.save().cli(*RUN, ok=False)
    own = statuses(project)[STATE_ID]
    assert (own["outcome"], own["last_success"]) == ("failed", succeeded)
    assert "the source broke in orders" in project.cli("status").stdout

    project.cli("resync", *RUN[1:], "users")
    assert statuses(project)[STATE_ID]["outcome"] == "succeeded"
    assert codes(project) == ["plugin-failed"]
    del project.tap["config"]["fail_in"]
    project.save().cli("resync", *RUN[1:], "orders")
    assert codes(project) == []


def test_a_run_that_holds_a_stream_back_is_no_success_of_its_schedule(project):
    def last_success():
        listed = json.loads(project.cli("schedule", "list", "--format=json").stdout)
        return listed["schedules"]["elt"][0]["last_successful_run_ended_at"]

    project.inline(
        "schedule", "add", "s", "--interval=@daily", f"--extractor={RUN[1]}", f"--loader={RUN[2]}"
    )
    set_source(project, orders=stream(total=5), users=users())
    project.cli("schedule", "run", "s")
    succeeded = last_success()
    set_source(project, orders=stream(id=None), users=users())
    assert "Loaded tap-shop" in project.cli("schedule", "run", "s", ok=False).stderr
    assert last_success() == succeeded is not None


def test_a_run_that_is_refused_before_it_starts_has_failed(project):
    project.cli(*RUN)
    project.source({})
    project.cli(*RUN, ok=False)
    assert statuses(project)[STATE_ID]["outcome"] == "failed"
    assert codes(project) == ["source-lost"]


def test_drift_needs_attention_until_its_remedy_is_run(project):
    project.cli(*RUN)
    project.source(users={"rows": 3, "columns": {"id": "integer"}}, orders=5)
    project.cli(*RUN)
    project.cli("resync", *RUN[1:], "orders")
    assert codes(project) == ["source-changed"]
    assert "`email` has vanished" in project.cli("status").stdout
    run_the_remedy(project)
    assert codes(project) == []


def test_a_run_is_running_until_it_is_killed(project):
    project.tap["config"]["hold"] = "release"
    with project.save().started(*RUN) as run:
        project.held()
        assert statuses(project)[STATE_ID]["outcome"] == "running"
        assert codes(project) == []
        run.send_signal(signal.SIGKILL)
        run.wait()
    wait_until(lambda: statuses(project)[STATE_ID]["outcome"] == "failed")
    assert codes(project) == ["run-unfinished"]
    project.write("release", "")
    project.cli(*RUN)
    assert codes(project) == []


@pytest.mark.parametrize(("state", "outcome"), [("SUCCESS", "succeeded"), ("FAIL", "failed")])
def test_a_later_run_of_meltano_counts(project, state, outcome):
    project.cli(*RUN, ok=None)
    moment = f"{dt.datetime.now(dt.timezone.utc):%Y-%m-%d %H:%M:%S.%f}"
    with sqlite3.connect(project.root / ".meltano/meltano.db") as database:
        database.execute(
            "INSERT INTO runs (job_name, state, run_id, started_at, ended_at, payload, "
            "payload_flags) VALUES (?, ?, ?, ?, ?, '{}', 0)",
            (STATE_ID, state, "a" * 32, moment, moment),
        )
    own = statuses(project)[STATE_ID]
    assert (own["outcome"], own["rows"], bool(own["problems"])) == (outcome, None, state == "FAIL")


def test_it_follows_the_state_as_it_is_set_moved_and_cleared(project):
    project.tap["config"]["exit"] = 1
    project.save().cli(*RUN, ok=False)
    days = {"users": "2020-01-02T00:00:00Z", "orders": "2021-05-06T00:00:00Z"}
    bookmarks = {name: {"replication_key_value": day} for name, day in days.items()}
    state = json.dumps({"singer_state": {"bookmarks": {**bookmarks, "more": {"offset": 1}}}})
    project.inline("state", "set", "--force", STATE_ID, state)
    assert statuses(project)[STATE_ID]["oldest_bookmark"] == "2020-01-02T00:00:00+00:00"
    project.inline("state", "move", "--force", STATE_ID, "moved")
    assert [(name, each["outcome"]) for name, each in statuses(project).items()] == [
        ("moved", "failed")
    ]
    assert [each["code"] for each in statuses(project)["moved"]["problems"]] == ["plugin-failed"]
    project.inline("state", "clear", "--force", "moved")
    assert statuses(project) == {}


def test_dagster_counts_with_all_its_shards_but_not_with_a_one_off(project):
    project.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    project.tap["config"]["fail_in"] = "users"
    project.save().inline("prepare")
    materialize(build_meltano_definitions(project.root), ok=False)
    assert statuses(project)[STATE_ID]["outcome"] == "failed"
    assert codes(project) == ["plugin-failed"]

    del project.tap["config"]["fail_in"]
    defs = build_meltano_definitions(project.save().root)
    materialize(defs)
    before = statuses(project)[STATE_ID]
    assert (before["outcome"], before["rows"], before["problems"]) == ("succeeded", 2, [])
    materialize(defs, ok=False, settings={"tap-shop": {"exit": 1}})
    assert statuses(project)[STATE_ID] == before


def test_a_long_state_id_has_a_line_of_its_own_in_a_narrow_terminal(project):
    project.cli(*RUN)
    assert in_terminal(project, "status")[1].split()[:2] == [STATE_ID, "ok"]
    project.tap["config"] |= {"say": ["a long line " * 10], "exit": 1}
    project.save().cli(*RUN, f"--state-id-suffix={'x' * 32}", ok=False)
    lines = in_terminal(project, "status")
    assert (lines[1], lines[2].split()[0]) == (STATE_ID, "ok")
    assert " ".join(" ".join(lines).split()).count("a long line") == 10
    assert max(len(line) for line in lines if "elt.log" not in line) <= 80


@pytest.mark.slow
def test_with_a_real_loader_it_tells_of_verify_and_of_streams_that_are_held_back(warehouse):
    state_id, pair = warehouse.state_id, ("tap-shop", warehouse.name)
    warehouse.run()
    assert statuses(warehouse)[state_id]["verified"] is True

    warehouse.sql("DELETE FROM raw.orders WHERE id = 1")
    warehouse.cli("verify", *pair, ok=False)
    warehouse.run()
    own = statuses(warehouse)[state_id]
    assert (own["outcome"], own["verified"]) == ("succeeded", False)
    run_the_remedy(warehouse, state_id)
    assert codes(warehouse, state_id) == []

    succeeded = statuses(warehouse)[state_id]["last_success"]
    warehouse.sql("DELETE FROM raw.users")
    for _ in range(2):
        warehouse.run(ok=False)
    own = statuses(warehouse)[state_id]
    assert (own["outcome"], own["last_success"]) == ("failed", succeeded)
    assert own["verified"] is False
    assert [problem["streams"] for problem in own["problems"]] == [["users"]]
    # The other stream has loaded, and still no listing calls the run a success.
    history = json.loads(warehouse.inline("state", "history", state_id, "--format=json"))
    runs = json.loads(warehouse.inline("logs", "list", "--format=json"))["runs"]
    assert [each["outcome"] for each in history[:3]] == ["FAIL", "FAIL", "SUCCESS"]
    assert [each["state"] for each in runs[:3]] == ["FAIL", "FAIL", "SUCCESS"]
    run_the_remedy(warehouse, state_id)
    assert codes(warehouse, state_id) == []


@pytest.mark.slow
def test_a_resync_settles_its_own_differences_but_no_deleted_row(warehouse):
    def problems():
        found = statuses(warehouse)[warehouse.state_id]["problems"]
        return {(each["code"], *each["streams"]) for each in found}

    pair = ("tap-shop", warehouse.name)
    warehouse.source(users=5, orders=5)
    warehouse.run()
    warehouse.source(users=4, orders=5)
    for table in ("users", "orders"):
        warehouse.sql(f"DELETE FROM raw.{table} WHERE id = 1")
    warehouse.cli("verify", *pair, ok=False)
    assert ("rows-differ", "users") in problems()

    warehouse.cli("resync", *pair, "users")

    assert problems() == {("rows-differ", "orders"), ("rows-deleted", "users")}
