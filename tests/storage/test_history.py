"""What the history costs to read, and how much of it is kept."""

import json
import os
import time
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.storage import runs
from meltano_dagster.storage import sqlite as sqlite_module
from meltano_dagster.storage.retention import ALWAYS_KEPT_RUNS, Retention
from tests.storage.places import ID, Place, marks
from tests.support.project import STATE_ID

RUN = ("run", "tap-shop", "target-files")
LONG_AGO = "2020-01-01 00:00:00.000000"


def add_row(place, state, *, flags=1, notes=None, outcome="SUCCESS", at=LONG_AGO, run_id=None):
    """As Meltano writes one or, with `notes`, as 0.1.0 did."""
    run_id, payload = run_id or uuid4(), {} if state is None else {"singer_state": state}
    if notes is not None:
        payload["meltano_dagster"] = {"format": 1, "written_at": at, **notes}
    with place.storage.database.connect() as connection:
        connection.execute(
            "INSERT INTO runs (job_name, state, run_id, started_at, ended_at, payload, "
            "payload_flags) VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(ID, outcome, run_id.hex, at, at, json.dumps(payload), flags),
        )
    return run_id


def double_the_rows(place, times):
    columns = "job_name, state, started_at, ended_at, payload, payload_flags"
    for _ in range(times):
        place.sql(f"INSERT INTO runs ({columns}) SELECT {columns} FROM runs")


def history(place, limit=None):
    return [version.state for version in place.states.history(ID, limit)]


@pytest.fixture
def steps(monkeypatch):
    """Counts the steps of SQLite's machine, which no load on this one can change."""
    connect, taken = sqlite_module.sqlite3.connect, []

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: taken.append(None), 100)
        return connection

    def steps_of(action):
        with monkeypatch.context() as patch:
            patch.setattr(sqlite_module.sqlite3, "connect", counting)
            taken.clear()
            action()
        return len(taken)

    return steps_of


def test_nothing_costs_more_for_a_longer_history(sqlite, steps):
    storage = sqlite.storage

    def costs():
        for _ in range(20):
            sqlite.run(marks(users=2), run_id=(run_id := uuid4()))
        for _ in range(40):  # Each gets through a part of the backlog.
            sqlite.states.prune(ID, Retention())
        cursor = storage.runs.cursor_at_end()
        actions = {
            "history": lambda: history(sqlite, 1),
            "run": lambda: sqlite.run(marks(users=3)),
            "rollback": lambda: sqlite.states.rollback(ID, str(run_id)),
            "prune": lambda: sqlite.states.prune(ID, Retention()),
            "first tick": lambda: (storage.runs.cursor_at_end(), storage.runs.latest()),
            "tick": lambda: storage.runs.successes_since(cursor),
            "logs": lambda: (storage.runs.summaries(10), storage.runs.with_run_id(run_id)),
        }
        return {name: steps(action) for name, action in actions.items()}

    add_row(sqlite, marks(users=1))
    double_the_rows(sqlite, 10)
    short = costs()
    sqlite.sql("DELETE FROM runs WHERE run_id IS NOT NULL")
    double_the_rows(sqlite, 4)
    assert {name: cost for name, cost in costs().items() if cost > short[name] + 5} == {}


def test_only_the_states_that_are_shown_are_parsed(database, monkeypatch):
    for number in range(30):
        database.run({"number": number, "padding": "x" * 10_000})
    parse, parsed = runs.parse_json, []
    monkeypatch.setattr(runs, "parse_json", lambda text: parsed.append(len(text)) or parse(text))
    assert [state["number"] for state in history(database, 1)] == [29]
    assert len(database.storage.runs.summaries(30)) == 30
    assert sum(size > 10_000 for size in parsed) <= 3


def test_the_sensor_gets_large_states_a_few_at_a_time(sqlite):
    for _ in range(12):
        add_row(sqlite, {"padding": "x" * 2_500_000})
    first, cursor = sqlite.storage.runs.successes_since(None)
    second, _ = sqlite.storage.runs.successes_since(cursor)
    assert [run.id for run in first + second] == list(range(1, 11))


def test_meltanos_partial_states_are_shown_on_top_of_the_last_whole_one(database):
    add_row(database, marks(users=1, orders=1))
    add_row(database, marks(users=2), flags=2)
    add_row(database, None, flags=0, outcome="FAIL")
    found = {"action": "found"}
    add_row(database, marks(users=2, orders=1), notes=found, outcome="STATE_EDIT")
    add_row(database, marks(orders=3), flags=2)
    expected = [marks(users=2, orders=3), *[marks(users=2, orders=1)] * 2, marks(users=1, orders=1)]
    assert [history(database, limit) for limit in (1, 2, None)] == [
        expected[:1],
        expected[:2],
        expected,
    ]


def test_a_run_that_started_first_and_wrote_last_is_the_newest(sqlite):
    with sqlite.session() as slow:
        sqlite.run(marks(users=1), force=True)
        slow.checkpoint(marks(users=2))
        slow.commit()
    assert history(sqlite, 1) == [sqlite.stored()] == [marks(users=2)]


JSON = st.recursive(
    st.sampled_from(["meltano_dagster", '"meltano_dagster": {}}', 1]),
    lambda inner: st.dictionaries(st.sampled_from(["meltano_dagster", 'a"meltano_dagster']), inner),
    max_leaves=5,
)


@given(JSON, JSON)
def test_our_notes_are_told_from_anything_that_looks_like_them(state, details):
    assert runs.read_notes(dump_json({"singer_state": state})) == {}
    payload = {"singer_state": state, "meltano_dagster": {"details": details}}
    assert runs.read_notes(dump_json(payload)) == {"details": details}


def test_old_rows_of_ours_give_up_their_state_and_nothing_else_does(database):
    theirs = add_row(database, marks(users=0))
    details = {"details": {"rows": {"users": 1}}}
    ours = [add_row(database, marks(users=n), notes=details) for n in range(1, 15)]
    database.run(marks(users=15))
    before = database.sql("SELECT * FROM runs WHERE id = 1")

    database.states.prune(ID, Retention(days=100_000))
    assert len(history(database)) == 17  # With the state that the last run found.
    database.states.prune(ID, Retention())
    assert len(history(database)) == ALWAYS_KEPT_RUNS
    assert database.sql("SELECT * FROM runs WHERE id = 1") == before
    assert database.stored() == marks(users=15)
    [pruned] = database.storage.runs.with_run_id(ours[0])
    assert (pruned.singer_state, pruned.details) == (None, details["details"])

    with pytest.raises(ConfigurationError, match="has no run"):
        database.states.rollback(ID, str(ours[0]))
    assert database.states.rollback(ID, str(theirs)).state == marks(users=0)


def test_large_states_are_kept_as_far_as_there_is_room(database):
    for number in range(20):
        database.run({"number": number, "padding": "x" * 70_000})
        database.states.prune(ID, Retention(megabytes=1))
    assert [state["number"] for state in history(database)] == list(range(19, 5, -1))


def test_the_recent_runs_are_kept_with_all_of_their_shards(sqlite):
    for number in range(12):
        run_id = uuid4()
        for index in range(3):
            shard = {"group": str(number), "index": index, "streams": []}
            add_row(sqlite, marks(users=number), notes={"shard": shard}, run_id=run_id)
    sqlite.states.prune(ID, Retention())
    assert history(sqlite) == [marks(users=number) for number in range(11, 1, -1)]


def test_a_run_removes_old_states_and_our_old_logs(project):
    project.cli(*RUN)
    [old] = (project.root / ".meltano/logs/elt").glob("*/*/elt.log")
    theirs = project.write(f".meltano/logs/elt/{STATE_ID}/{uuid4()}/elt.log", "[info] Running\n")
    for path in (old, theirs):
        os.utime(path, (time.time() - 10 * 86_400,) * 2)
    place = Place(project.root / ".meltano")
    place.sql("UPDATE runs SET ended_at = datetime('now', '-10 days')")
    for number in range(ALWAYS_KEPT_RUNS):
        place.states.set(STATE_ID, {"singer_state": {"bookmarks": {}, "number": number}})

    project.cli(*RUN)
    assert (old.exists(), len(place.states.history(STATE_ID))) == (True, 12)
    warned = project.save(retention={"days": 0}).cli(*RUN)
    assert "`retention.days` must be" in warned.stderr
    project.save(retention={"days": 7}).cli(*RUN)
    assert (old.parent.exists(), len(place.states.history(STATE_ID))) == (False, 13)
    assert theirs.exists()


def test_logs_list_has_one_line_for_a_run_whose_shard_failed(project):
    project.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    project.tap["config"]["fail_in"] = "orders"
    project.save().cli(*RUN, ok=False)
    [run] = json.loads(project.cli("logs", "list", "--format=json").stdout)["runs"]
    assert (run["job_name"], run["state"]) == (STATE_ID, "FAIL")
    shown = project.cli("logs", "show", "--format=json", run["log_id"]).stdout
    assert json.JSONDecoder().raw_decode(shown)[0] == run
