"""One holder for each state ID."""

import os
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from uuid import uuid4

import pytest

from meltano_dagster.errors import RunCancelledError, StateLockedError, StorageError
from meltano_dagster.singer.state import Shard
from tests.storage.places import ID, eventually, marks, until_it_raises

HOLD = """
with session() as held:
    held.checkpoint({"bookmarks": {"users": 1}})
    input()
"""


def ago(**duration):
    return f"'{datetime.now(timezone.utc) - timedelta(**duration):%Y-%m-%d %H:%M:%S.%f}'"


def test_a_second_run_is_refused_unless_forced(database):
    with database.session(run_id=(run_id := uuid4())) as first:
        with pytest.raises(StateLockedError, match=f"'{ID}'.*{run_id}.*process {os.getpid()}"):
            database.run(marks(users=1))
        database.run(marks(users=1), state_id="another")
        database.run(marks(users=2), force=True)
        assert database.stored() == marks(users=2)
        with pytest.raises(StateLockedError):
            database.run(marks(users=3))
        first.checkpoint(marks(users=4))
        first.commit()
    assert database.stored() == marks(users=4)


def test_a_waiting_run_reads_what_the_holder_wrote(database):
    with database.session() as first:

        def wait():
            first.checkpoint(marks(users=1))
            first.commit()

        with database.session(wait=wait) as second:
            assert second.state == marks(users=1)


def test_a_run_cancelled_while_waiting_leaves_no_row(sqlite):
    def cancel():
        raise RunCancelledError("Stopped.")

    with sqlite.session(), pytest.raises(RunCancelledError):
        sqlite.run(marks(users=1), wait=cancel)
    assert len(sqlite.storage.runs.latest()) == 1


def test_runs_started_together_on_a_new_database_take_turns(database):
    script = """
print("ready")
input()
for _ in range(5):
    with session(wait=lambda: time.sleep(0.01)) as turn:
        time.sleep(0.01)
        turn.checkpoint({"count": turn.state.get("count", 0) + 1})
        turn.commit()
"""
    with ExitStack() as stack:
        processes = [stack.enter_context(database.process(script)) for _ in range(5)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        assert [process.wait() for process in processes] == [0] * 5
    assert database.stored() == {"count": 25}


def test_a_killed_run_is_known_dead_at_once(anywhere):
    with anywhere.process(HOLD):
        eventually(anywhere.stored)
        with pytest.raises(StateLockedError):
            anywhere.run({})
    if anywhere.postgres:  # The server needs a moment to see that the socket has closed.
        eventually(lambda: not anywhere.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))
    with anywhere.session() as session:
        assert session.state == marks(users=1)
        assert [str(run.state) for run in anywhere.storage.runs.latest()] == ["RUNNING", "FAIL"]


def test_the_lock_file_of_a_run_killed_while_saving_holds_nobody_up(folder):
    folder.backend["lock_timeout_seconds"] = 3600
    with folder.process(HOLD):
        eventually(folder.stored)
    (folder.root / "state" / ID / "lock").write_text(str(datetime.now(timezone.utc).timestamp()))
    folder.run(marks(users=2))
    assert folder.stored() == marks(users=2)


def test_a_holder_with_another_lock_directory_is_not_taken_for_dead(sqlite, tmp_path_factory):
    elsewhere = replace(sqlite, root=tmp_path_factory.mktemp("copy"))
    with sqlite.session():
        (elsewhere.root / "meltano.db").symlink_to(sqlite.root / "meltano.db")
        with pytest.raises(StateLockedError):
            elsewhere.run({})


@pytest.mark.parametrize(
    ("started", "heartbeat", "holds"),
    [(9999, 4, True), (9999, 6, False), (23 * 60, None, True), (25 * 60, None, False)],
)
def test_meltanos_row_holds_until_it_is_stale(database, started, heartbeat, holds):
    database.seed(users=1)
    database.sql(
        "INSERT INTO runs (job_name, state, started_at, last_heartbeat_at) VALUES "
        f"('{ID}', 'RUNNING', {ago(minutes=started)}, "
        f"{ago(minutes=heartbeat) if heartbeat else 'NULL'})"
    )
    if holds:
        with pytest.raises(StateLockedError, match=r"Meltano's run .* expires at"):
            database.run({})
    else:
        database.run({})
        assert [str(run.state) for run in database.storage.runs.latest()] == ["SUCCESS", "FAIL"]


def test_the_heartbeat_goes_on_without_checkpoints(sqlite):
    with sqlite.session():
        for _ in range(2):
            sqlite.sql("UPDATE runs SET last_heartbeat_at = NULL")
            eventually(lambda: sqlite.storage.runs.latest()[0].last_heartbeat_at)


def test_a_run_that_lost_its_lock_writes_no_more(database):
    def run():
        with database.session() as session:
            database.sql("UPDATE runs SET state = 'FAIL'")  # As Meltano does to a stale run.
            database.run(marks(users=9))
            session.checkpoint(marks(users=1))
            until_it_raises(session)

    with pytest.raises(StorageError, match=r"^The lock on .* was lost"):
        run()
    assert database.stored() == marks(users=9)


def test_a_run_whose_row_was_deleted_leaves_the_row_that_took_its_id(sqlite):
    with ExitStack() as others, sqlite.session("first") as first:
        sqlite.sql("DELETE FROM runs")
        others.enter_context(sqlite.session())
        with pytest.raises(StorageError, match="was lost"):
            first.commit()
        with pytest.raises(StateLockedError):
            sqlite.run({})


def test_shards_share_only_with_the_other_shards_of_their_group(database):
    def shard(group, index, stream):
        return Shard(group, index, frozenset({stream}))

    with database.session(shard=shard("a", 0, "users")):
        database.run({}, shard=shard("a", 1, "orders"))
        for other in (None, shard("a", 0, "x"), shard("b", 1, "x"), shard("a", 1, "users")):
            with pytest.raises(StateLockedError):
                database.run({}, shard=other)
    with database.session(), pytest.raises(StateLockedError):
        database.run({}, shard=shard("a", 1, "orders"))
