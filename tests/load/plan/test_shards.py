"""An extractor's streams, split over pipelines that run at once."""

import json

import pytest

from tests.support.project import STATE_ID, wait_until
from tests.support.unruly import PAIR, assert_nothing_survives, rewrite

ROWS = {"d": 4, "b": 2, "e": 5, "a": 1, "c": 3}
CHOSEN = "chosen = [s['tap_stream_id'] for s in option('--catalog')['streams'] if s['selected']]\n"


@pytest.fixture
def project(project):
    project.source(ROWS)
    project.tap["annotations"] = {"dagster": {"shards": 3, "independent_streams": True}}
    return project.save()


def all_held(project, count=3):
    wait_until(lambda: len(project.held()) == count, 30)


def test_sorted_streams_are_dealt_to_pipelines_that_run_at_once(project):
    project.tap["config"]["hold"] = "release"
    rewrite(
        project, "tap", f"{CHOSEN}Path('shard-' + ''.join(sorted(chosen))).touch(); tap(config)"
    )
    with project.save().started(*PAIR) as run:
        all_held(project)
        assert "is in use by" in project.cli(*PAIR, ok=False, timeout=30).stderr
        project.write("release", "")
        assert run.wait(30) == 0
    assert {path.name[6:] for path in project.root.glob("shard-*")} == {"ad", "be", "c"}
    assert project.bookmarks() == ROWS
    assert len(json.loads(project.cli("state", "history", "--format=json", STATE_ID).stdout)) == 1


def test_a_shard_does_not_write_back_the_stale_bookmarks_that_its_tap_echoes(project):
    project.cli(*PAIR)
    doubled = {stream: 2 * rows for stream, rows in ROWS.items()}
    project.source(doubled)
    project.tap["config"]["hold"] = "release"
    with project.save().started(*PAIR) as run:
        all_held(project)
        project.write("release", "")
        assert run.wait(30) == 0
    assert project.bookmarks() == doubled
    assert {stream: len(project.rows(stream)) for stream in ROWS} == doubled


def test_shards_that_fail_are_all_reported_and_leave_the_others_work_saved(project):
    body = "if 'c' not in chosen: sys.exit('no ' + min(chosen))\ntime.sleep(0.5); tap(config)"
    rewrite(project, "tap", CHOSEN + body)
    stderr = project.cli(*PAIR, ok=False).stderr
    assert "    no a\n" in stderr
    assert "    no b\n" in stderr
    assert "Loaded tap-shop target-files (shard 3 of 3)" in stderr
    assert project.bookmarks() == {"c": 3}


def test_a_stop_reaches_every_shard(project):
    rewrite(project, "tap", "tap(config); Path(f'release.{os.getpid()}').touch(); forever()")
    with project.started(*PAIR) as run:
        all_held(project)
        run.terminate()
        assert run.wait(30) == 143
    assert project.bookmarks() == ROWS
    assert_nothing_survives(project)


def test_a_single_file_has_one_writer_at_a_time(project):
    project.target["namespace"] = "target_duckdb"
    project.target["config"]["filepath"] = "warehouse.duckdb"
    body = "os.mkdir('writing'); time.sleep(0.3); target(config); os.rmdir('writing')"
    rewrite(project, "target", body)
    assert "Waiting for another run to finish with" in project.save().cli(*PAIR).stderr
    assert project.bookmarks() == ROWS


def test_tables_of_one_name_in_two_schemas_can_be_in_different_shards(project):
    body = f"""
if "--discover" in sys.argv:
    emit({{"streams": [{{"tap_stream_id": s + "-users", "stream": "users"}} for s in "ab"]}})
    sys.exit()
{CHOSEN}time.sleep(0.5)
state(**dict.fromkeys(chosen, 1))
"""
    rewrite(project, "tap", body, discovers=False)
    project.cli(*PAIR)
    assert project.bookmarks() == {"a-users": 1, "b-users": 1}


def test_streams_that_are_not_known_to_be_independent_are_refused(project):
    project.tap["annotations"] = {"dagster": {"shards": 3}}
    assert "`independent_streams: true`" in project.save().cli(*PAIR, ok=False).stderr
    assert not project.tap_calls()


def test_log_based_replication_is_refused(project):
    project.source(a={"rows": 1, "method": "LOG_BASED"}, b=1)
    assert "log-based streams (a)" in project.cli(*PAIR, ok=False).stderr
    assert not project.tap_calls()


def test_an_extractor_without_a_catalog_is_refused(project):
    project.tap["capabilities"] = ["state"]
    assert "takes no catalog" in project.save().cli(*PAIR, ok=False).stderr


def test_stored_state_that_is_not_per_stream_is_refused(project):
    project.cli("state", "set", "--force", STATE_ID, '{"singer_state": {"position": 7}}')
    assert project.cli(*PAIR, ok=False).stderr.count("not per stream") == 1
    assert not project.tap_calls()


@pytest.mark.parametrize("value", [{"position": 7}, {"bookmarks": {"everything": 7}}])
def test_sent_state_that_is_not_per_stream_is_refused(project, value):
    rewrite(project, "tap", f"emit({{'type': 'STATE', 'value': {value!r}}})")
    assert "not per stream" in project.cli(*PAIR, ok=False).stderr
    assert "7" not in project.cli("state", "get", STATE_ID).stdout
