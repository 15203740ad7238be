"""What a run does to state."""

import shutil
import sqlite3
from contextlib import ExitStack
from uuid import uuid4

import pytest

from meltano_dagster.errors import ConfigurationError, PluginFailedError, StorageError
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import Shard, StateStrategy
from meltano_dagster.storage.runs import RunState
from meltano_dagster.storage.sqlite import SqliteConnection
from tests.storage.places import ID, eventually, marks, until_it_raises


def test_the_life_of_a_state_id(anywhere):
    with anywhere.session() as session:
        assert session.state == {}
        session.checkpoint(marks(users={"at": 1, "offset": 5}, old=7))
        eventually(anywhere.stored)
        session.commit({"rows": {"users": 1}})
    assert anywhere.states.get(ID) == {"singer_state": marks(users={"at": 1, "offset": 5}, old=7)}

    with anywhere.session() as failing:
        assert failing.state == session.state
        failing.checkpoint(marks(orders=1))
        failing.checkpoint(marks(users={"at": 2}))
    assert anywhere.stored() == marks(users={"at": 2}, old=7, orders=1)

    anywhere.run(marks(orders=2), strategy=StateStrategy.MERGE)
    assert anywhere.stored() == marks(users={"at": 2}, old=7, orders=2)

    anywhere.run(marks(orders=99), save=False)
    anywhere.run({})
    assert anywhere.stored() == marks(users={"at": 2}, old=7, orders=2)

    with anywhere.session() as session:
        session.checkpoint(marks(users=3))
        eventually(lambda: anywhere.stored() == marks(users=3, old=7, orders=2))
        session.commit()
    assert session.state == anywhere.stored() == marks(users=3)

    runs = anywhere.storage.runs.latest(ID)
    assert [str(run.state) for run in runs] == [*["SUCCESS"] * 4, "FAIL", "SUCCESS"]
    assert runs[-1].details == {"rows": {"users": 1}}
    assert anywhere.states.ids() == [ID]
    assert list((anywhere.root / "locks").glob("*")) == []


def test_numbers_survive_exactly(anywhere):
    text = '{"bookmarks": {"lsn": 123456789012345678901234567890, "at": 0.12345678901234567890}}'
    anywhere.run(parse_json(text))
    anywhere.run(marks(), strategy=StateStrategy.MERGE)
    with anywhere.session() as session:
        assert dump_json(session.state) == text
    assert dump_json(anywhere.states.history(ID)[-1].state) == text


def test_a_run_that_confirms_nothing_stores_nothing(sqlite):
    sqlite.run({})
    assert sqlite.states.ids() == []


def test_checkpoints_do_not_wait_for_the_database_and_only_the_newest_is_saved(sqlite):
    with sqlite.session() as session:
        sqlite.sql("CREATE TABLE saves (state)")
        for event in ("INSERT", "UPDATE"):
            sqlite.sql(
                f"CREATE TRIGGER on_{event} AFTER {event} ON state "
                "BEGIN INSERT INTO saves VALUES (NEW.completed_state); END"
            )
        blocker = sqlite3.connect(sqlite.root / "meltano.db")
        blocker.execute("BEGIN IMMEDIATE")
        for number in range(10_000):
            session.checkpoint(marks(users=number))
        blocker.close()
        session.commit()
    assert sqlite.stored() == marks(users=9_999)
    assert len(sqlite.sql("SELECT * FROM saves")) <= 2


def test_a_run_fails_if_state_cannot_be_saved(folder):
    with ExitStack() as stack:
        session = stack.enter_context(folder.session())
        shutil.rmtree(folder.root / "state")
        (folder.root / "state").touch()
        session.checkpoint(marks(users=1))
        with pytest.raises(StorageError, match="cannot be used"):
            until_it_raises(session)
        with pytest.raises(StorageError, match="cannot be used"):
            session.commit()
        with pytest.raises(StorageError, match="cannot be used"):
            stack.close()
    assert folder.storage.runs.latest()[0].state is RunState.FAIL


def test_a_failed_last_save_is_reported_with_the_failure_before_it(sqlite):
    def run():
        with sqlite.session() as session:
            sqlite.sql("DROP TABLE state")
            session.checkpoint(marks(users=1))
            raise PluginFailedError("tap-a exited with 3.")

    with pytest.raises(StorageError, match=r"tap-a exited with 3.\n.* was not saved either"):
        run()


def test_a_save_that_fails_as_it_commits_is_not_reported_as_stored(sqlite, monkeypatch):
    sqlite.run(marks(users=1))
    execute = SqliteConnection.execute

    def on_a_full_disk(connection, statement, *parameters):
        if statement == "COMMIT":
            raise StorageError("The disk is full.")
        return execute(connection, statement, *parameters)

    with monkeypatch.context() as patch, ExitStack() as stack:
        session = stack.enter_context(sqlite.session())
        patch.setattr(SqliteConnection, "execute", on_a_full_disk)
        session.checkpoint(marks(users=2))
        with pytest.raises(StorageError, match="full"):
            stack.close()
    assert session.state == sqlite.stored() == marks(users=1)


def test_a_backend_that_cannot_be_written_stops_the_run_before_it_starts(folder):
    (folder.root / "state").mkdir()
    (folder.root / "state" / ID).symlink_to("nowhere")
    with pytest.raises(StorageError, match="cannot be used"), folder.session():
        pytest.fail("the run started")


@pytest.mark.parametrize(
    "text", ['{"singer_state": {"bookm', "", "[]", '{"singer_state": 42}', '{"bookmarks": {}}']
)
def test_damaged_state_stops_the_run_and_can_be_rolled_back(sqlite, text):
    sqlite.run(marks(users=1))
    sqlite.sql(f"UPDATE state SET completed_state = '{text}'")
    with pytest.raises(StorageError, match=f"'{ID}' in the system database is damaged"):
        sqlite.run(marks(users=2))
    sqlite.states.rollback(ID)
    assert sqlite.stored() == marks(users=1)


SHARD_SCRIPT = """
index = arguments[0]
with session(shard=Shard("group", index, frozenset({f"s{index}"}))) as shard:
    print("holding")
    input()
    for number in range(1, 4):
        shard.checkpoint({"bookmarks": {**shard.state["bookmarks"], f"s{index}": number}})
        time.sleep(0.05)
    if index != 2:
        shard.commit()
"""


def test_shards_in_several_processes_keep_each_others_bookmarks(anywhere):
    anywhere.seed(s0=0, s1=0, s2=0, old=7)
    with ExitStack() as stack:
        shards = [stack.enter_context(anywhere.process(SHARD_SCRIPT, n)) for n in range(3)]
        assert [shard.stdout.readline() for shard in shards] == ["holding\n"] * 3
        for shard in shards:
            print(file=shard.stdin, flush=True)
        assert [shard.wait() for shard in shards] == [0, 0, 0]
    assert anywhere.stored() == marks(s0=3, s1=3, s2=3, old=7)


def test_the_shards_of_a_run_are_one_version_in_the_history(sqlite):
    run_id = uuid4()
    users, orders = (Shard("g", n, frozenset({name})) for n, name in enumerate(["users", "orders"]))
    with sqlite.session(run_id=run_id, shard=users) as failing:
        failing.checkpoint(marks(users=1))
    sqlite.run(marks(orders=1), run_id=run_id, shard=orders)
    [version] = sqlite.states.history(ID)
    assert (version.outcome, version.state) == (RunState.FAIL, marks(users=1, orders=1))

    sqlite.run(marks(users=2), run_id=run_id, shard=users)
    assert [version.outcome for version in sqlite.states.history(ID)] == [RunState.SUCCESS]


@pytest.mark.parametrize("state", [{"lsn": 5}, marks(tenant=5)])
def test_a_shard_refuses_a_tap_whose_state_is_not_per_stream(sqlite, state):
    sqlite.seed(users=1)
    with pytest.raises(ConfigurationError, match="not per stream"):
        sqlite.run(state, shard=Shard("g", 0, frozenset({"users"})))
    assert sqlite.stored() == marks(users=1)


def test_a_shard_refuses_stored_state_that_is_not_per_stream(sqlite):
    sqlite.run({"lsn": 5})
    shard = Shard("g", 0, frozenset({"users"}))
    with pytest.raises(ConfigurationError, match="'lsn'"), sqlite.session(shard=shard):
        pytest.fail("the run started")
