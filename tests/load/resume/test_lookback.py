"""Rows that come late, or are dated far ahead, are loaded all the same."""

import sqlite3
from contextlib import closing

import psycopg2
import pytest

from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace
from tests.support.project import STATE_ID
from tests.support.timed import Timed, ago

FAR = "2099-01-01T00:00:00.000000+00:00"


@pytest.fixture
def timed(project):
    project.tap["annotations"] = {"dagster": {"lookback": "15m"}}
    return Timed(project)


def test_a_late_row_is_found_and_the_bookmark_stays_what_the_tap_wrote(timed):
    timed.add(4, at=(newest := ago(minutes=1)))
    timed.run()
    timed.add(5, at=ago(minutes=14))
    timed.add(6, at=ago(minutes=17))
    timed.run()
    assert (timed.sent(), timed.bookmark()) == ([5, 4], newest)


def test_a_quiet_table_costs_nothing_more(timed):
    timed.add(4, at=ago(minutes=25))
    timed.add(5, at=ago(minutes=20))
    for _ in range(2):
        timed.run()
    assert timed.sent() == [5]


def test_a_time_that_the_tap_only_repeats_is_not_stored(timed):
    timed.add(4, at=FAR)
    timed.run()
    del timed.tables["users"][4]
    timed.run()
    assert (timed.sent(), timed.bookmark()) == ([], FAR)


def test_streams_have_margins_of_their_own_and_an_unknown_loader_has_none(timed):
    timed.project.tap["annotations"] = {"dagster": {"streams": {"use*": {"lookback": "2h"}}}}
    timed.add(4, at=ago(minutes=1))
    timed.run()
    timed.add(5, at=ago(minutes=10))
    timed.add(6, at=ago(minutes=100))
    timed.run()
    assert (timed.sent(), timed.sent("orders")) == ([6, 5, 4], [4])


def test_a_margin_of_zero_still_passes_a_row_that_is_dated_far_ahead(timed):
    timed.project.tap["annotations"] = {"dagster": {"lookback": 0}}
    timed.add(4, at=FAR)
    timed.run()
    timed.add(5, at=ago(minutes=5))
    timed.add(6, at=ago(seconds=-5))
    timed.run()
    assert timed.sent() == [6, 4]


def test_a_state_with_no_reading_looks_back_from_the_last_run_of_its_id(timed):
    timed.add(4, at=ago(minutes=1))
    timed.run()
    state = timed.project.inline("state", "get", STATE_ID)
    for state_id in (STATE_ID, f"{STATE_ID}:new"):
        timed.project.inline("state", "set", "--force", state_id, state)
    timed.add(5, at=ago(minutes=5))
    timed.run()
    assert timed.sent() == [5, 4]
    timed.run("--state-id-suffix", "new")
    assert timed.sent() == [4]


def test_a_later_run_that_did_not_read_a_stream_does_not_shorten_its_lookback(timed):
    timed.add(4, at=ago(minutes=61))
    timed.run()
    with closing(sqlite3.connect(timed.project.root / ".meltano/meltano.db")) as database, database:
        database.execute("UPDATE runs SET started_at = datetime('now', '-1 hour')")
    state = timed.project.inline("state", "get", STATE_ID)
    timed.project.inline("state", "set", "--force", STATE_ID, state)
    timed.add(5, at=ago(minutes=65))
    timed.run(env={"TAP_SHOP__SELECT_FILTER": '["orders"]'})
    timed.run()
    assert timed.sent() == [5, 4]


def test_a_bad_margin_is_reported(timed):
    timed.project.tap["annotations"] = {"dagster": {"lookback": 15}}
    assert "such as 90m" in timed.run()


def test_a_run_says_which_streams_it_only_read_again(timed):
    def read_again():
        timed.run()
        with Workspace(MeltanoProject(timed.project.root)) as workspace:
            return workspace.storage.runs.latest(STATE_ID)[0].details.get("read_again", [])

    assert read_again() == []
    assert read_again() == ["users", "orders"]
    timed.add(4, at=ago(minutes=2))
    timed.add(5, at=ago(minutes=1))
    assert read_again() == []
    assert read_again() == ["users", "orders"]
    timed.tables["users"][6] = ago(minutes=3)
    assert read_again() == ["orders"]


@pytest.mark.slow
def test_a_late_commit_a_row_of_2099_and_a_null_with_the_published_plugins(replica):
    source = replica.source
    source.query(
        "CREATE TABLE users (id int PRIMARY KEY, name text, updated_at timestamptz DEFAULT now()); "
        "INSERT INTO users SELECT n, 'old', '2024-01-01Z' FROM generate_series(1, 3) n; "
        "INSERT INTO users VALUES (4, 'undated', NULL)"
    )
    replica.replicate("INCREMENTAL", key="updated_at")

    def assert_replicated():
        sql = "SELECT id, name FROM {}users ORDER BY id"
        assert replica.sql(sql.format("raw.")) == source.query(sql.format(""))

    with psycopg2.connect(source.uri.replace("+psycopg2", "")) as slow:
        slow.cursor().execute(
            "INSERT INTO users VALUES (5, 'late'); "
            "UPDATE users SET name = 'late', updated_at = now() WHERE id = 1"
        )
        source.query("INSERT INTO users VALUES (6, 'prompt')")
        first = replica.run()
    slow.close()
    assert "[null-replication-key]" in first
    assert "public-users: 1 with no updated_at" in first

    source.query("INSERT INTO users VALUES (7, 'far', '2099-01-01Z')")
    assert "warning" not in replica.run()
    assert_replicated()

    source.query("UPDATE users SET name = 'new', updated_at = now() WHERE id = 2")
    replica.run()
    assert_replicated()
    assert replica.bookmarks()["public-users"]["replication_key_value"].startswith("2099")
