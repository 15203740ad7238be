"""Reading the runs table."""

from datetime import datetime, timezone
from uuid import uuid4

import pytest

from meltano_dagster.errors import StorageError
from tests.storage.places import ID, marks


class Follower:
    def __init__(self, place, cursor=None):
        self.runs, self.cursor = place.storage.runs, cursor

    def news(self, **options):
        runs, self.cursor = self.runs.successes_since(self.cursor, **options)
        return [run.state_id for run in runs]


def test_a_run_is_read_back_whole(database):
    before, run_id, runs = datetime.now(timezone.utc), uuid4(), database.storage.runs
    assert runs.latest() == []
    database.run(marks(users=1), run_id=run_id, trigger="dagster")
    with database.session():
        pass
    database.seed(users=5)

    _, run = runs.latest(ID)
    assert (run.run_id, run.state_id, run.trigger) == (run_id, ID, "dagster")
    assert (run.singer_state, run.details) == (marks(users=1), {})
    assert before <= run.started_at <= run.ended_at <= datetime.now(timezone.utc)
    assert runs.with_run_id(run_id) == [run]
    assert [str(run.state) for run in runs.latest()] == ["FAIL", "SUCCESS"]
    assert runs.latest("another") == []


def test_each_success_is_reported_once_in_whatever_order_runs_end(database):
    follower = Follower(database)
    assert follower.news() == []
    with database.session("slow") as slow, database.session("failing"):
        database.run({}, "quick")
        database.seed(users=1)
        assert follower.news() == ["quick"]
        assert follower.news() == []
        slow.commit()
    assert follower.news() == ["slow"]
    assert follower.news() == []


def test_a_cursor_at_the_end_skips_only_what_has_ended(database):
    with database.session("slow") as slow:
        database.run({}, "earlier")
        follower = Follower(database, database.storage.runs.cursor_at_end())
        slow.commit()
    database.run({}, "later")
    assert follower.news() == ["slow", "later"]


def test_a_backlog_comes_in_portions_and_the_cursor_does_not_grow(sqlite):
    follower, names = Follower(sqlite), [f"run-{number}" for number in range(7)]
    for name in names:
        sqlite.run({}, name)
    assert follower.news(limit=4) == names[:4]
    size = len(follower.cursor)
    assert follower.news(limit=4) == names[4:]
    assert len(follower.cursor) == size


def test_a_row_that_shows_up_behind_a_newer_one_is_reported(database):
    follower = Follower(database)
    for name in ("first", "late", "last"):
        database.run({}, name)
    database.sql("CREATE TABLE uncommitted AS SELECT * FROM runs WHERE job_name = 'late'")
    database.sql("DELETE FROM runs WHERE job_name = 'late'")
    assert follower.news() == ["first", "last"]
    database.sql("INSERT INTO runs SELECT * FROM uncommitted")
    assert follower.news() == ["late"]
    assert follower.news() == []


@pytest.mark.parametrize("removed", ["id > 0", "id > 1"])
def test_ids_that_are_used_again_hide_no_run(sqlite, removed):
    follower = Follower(sqlite)
    sqlite.run({}, "a")
    sqlite.run({}, "b")
    assert follower.news() == ["a", "b"]
    sqlite.sql(f"DELETE FROM runs WHERE {removed}")
    sqlite.run({}, "c")
    assert follower.news() == ["c"]
    assert follower.news() == []


def test_a_foreign_cursor_is_refused(sqlite):
    with pytest.raises(StorageError, match="Reset"):
        Follower(sqlite, "17").news()
