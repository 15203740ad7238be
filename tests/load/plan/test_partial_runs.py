"""No run makes another skip rows: subsets, shards, overrides and refreshes, as a user runs them."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.project import STATE_ID
from tests.support.state_model import Load, OnProcesses
from tests.support.styled_tap import SEPARABLE, STYLES
from tests.support.unruly import PAIR, noted, rewrite

EL = ("el", *PAIR[1:], "--state-id", STATE_ID)
FIRST = {"date": [1], "orders": [2], "users": [3]}
LATER = {"date": [1, 4], "orders": [2, 6], "users": [3, 5]}
EVERY_ROW = {stream: set(rows) for stream, rows in LATER.items()}
ORDERS = frozenset({"orders"})


def after_a_whole_run(project, style):
    pipeline = OnProcesses(style, project)
    pipeline.run(Load(), FIRST)
    pipeline.set_world(LATER)
    return pipeline


def state(project, state_id=STATE_ID):
    return json.loads(project.inline("state", "get", state_id)).get("singer_state")


@pytest.mark.parametrize("style", STYLES)
def test_a_stream_that_runs_alone_costs_the_others_no_rows(project, style):
    pipeline = after_a_whole_run(project, style)
    alone = "date" if style in ("last_updated", "cursor named like a stream") else "orders"
    subset = Load(frozenset({alone}))

    assert pipeline.run(subset, LATER)[0] == [(alone, LATER[alone][1])]
    assert pipeline.run(subset, LATER)[0] == []
    warnings = [e.text for e in pipeline.events if getattr(e, "level", None) == "warning"]
    assert bool(warnings) == (style not in SEPARABLE)
    sent, _ = pipeline.run(Load(), LATER)
    assert pipeline.rows("usual") == EVERY_ROW
    assert ((alone, LATER[alone][1]) in sent) == (style not in SEPARABLE)


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        ((*EL, "--select", "orders"), {}),
        ((*EL, "--exclude", "users"), {}),
        (PAIR, {"TAP_SHOP__SELECT_FILTER": '["orders"]'}),
        (PAIR, {"TAP_SHOP__SELECT": '["orders.*"]'}),
        (PAIR, {"ONLY": "orders"}),
        ((*EL, "--catalog", "orders.json"), {}),
    ],
    ids=["select", "exclude", "filter variable", "select variable", "reference", "catalog"],
)
def test_however_a_run_is_narrowed_a_shared_cursor_stays(project, arguments, env):
    if "ONLY" in env:
        project.tap["select"] = ["${ONLY}.*"]
        project.write(".env", "ONLY=*")
    pipeline = after_a_whole_run(project, "cursor")
    own = [{"breadcrumb": [], "metadata": {"selected": True}}]
    stream = {"tap_stream_id": "orders", "selected": True, "metadata": own}
    project.write("orders.json", json.dumps({"streams": [stream]}))
    before = state(project)

    assert "kept aside" in project.cli(*arguments, env=env).stderr
    assert state(project) == before
    project.cli(*PAIR)
    assert pipeline.rows("usual") == EVERY_ROW


def test_an_id_that_only_ever_has_some_streams_takes_their_progress(project):
    OnProcesses("cursor", project).set_world(FIRST)
    for _ in range(2):
        own = project.cli("el", *PAIR[1:], "--select", "orders", "--state-id", "orders")
        filtered = project.cli(*PAIR, env={"TAP_SHOP__SELECT_FILTER": '["users"]'})
        assert "warning" not in own.stderr + filtered.stderr
    assert state(project, "orders") == state(project) == {"cursor": {"at": 3}}


@pytest.mark.parametrize("style", ["cursor", "declared child", "bookmarks"])
def test_a_stream_that_joins_an_id_later_gets_its_earlier_rows(project, style):
    project.tap["select"] = ["date.*", "orders.*"]
    pipeline = after_a_whole_run(project, style)
    del project.tap["select"]
    project.save().cli(*PAIR)
    assert pipeline.rows("usual") == EVERY_ROW
    assert (("date", 1) in pipeline.sent()) == (style == "cursor")


@pytest.mark.parametrize(
    "between",
    [Load(frozenset({"date"})), Load(resync=frozenset({"date"}))],
    ids=["left out", "beside a resync"],
)
def test_a_stream_that_joins_later_gets_them_whatever_runs_first(project, between):
    project.tap["select"] = ["date.*", "orders.*"]
    pipeline = after_a_whole_run(project, "declared child")
    del project.tap["select"]
    pipeline.run(between, LATER)
    pipeline.run(Load(), LATER)
    assert pipeline.rows("usual") == EVERY_ROW


def test_a_stream_that_the_files_drop_holds_nothing_back_and_catches_up_on_its_return(project):
    pipeline = after_a_whole_run(project, "cursor")
    project.tap["select"] = ["orders.*"]
    assert "kept aside" not in project.save().cli(*PAIR).stderr
    assert state(project) == {"cursor": {"at": 6}}
    del project.tap["select"]
    assert "left out date, users" in project.save().cli(*PAIR).stderr
    assert pipeline.rows("usual") == EVERY_ROW
    assert pipeline.run(Load(), LATER)[0] == []


def test_a_stream_that_joins_after_a_turn_of_meltanos_gets_its_earlier_rows_too(project):
    project.tap["select"] = ["date.*", "orders.*"]
    pipeline = after_a_whole_run(project, "cursor")
    with closing(sqlite3.connect(project.root / ".meltano/meltano.db")) as database, database:
        database.execute("UPDATE runs SET payload = json_remove(payload, '$.meltano_dagster')")
    del project.tap["select"]
    project.save().cli(*PAIR)
    assert pipeline.rows("usual") == EVERY_ROW


def test_an_id_from_meltano_that_shows_other_streams_serves_their_children_too(project):
    pipeline = OnProcesses("declared child", project)
    pipeline.set_world(LATER)
    stored = {"bookmarks": {"date": {"at": 1}, "orders": {"at": 3}}}
    project.cli("state", "set", "--force", "nightly", json.dumps({"singer_state": stored}))
    project.cli("el", *PAIR[1:], "--state-id", "nightly", "--select", "orders")
    assert state(project, "nightly") == stored


def test_the_annotation_lets_a_stream_run_before_the_others_have_bookmarks(project):
    advice = project.cli(*EL, "--select", "users").stderr
    assert advice.count("independent_streams: true") == 1
    assert project.bookmarks() == {}
    project.tap["annotations"] = {"dagster": {"independent_streams": True}}
    assert "warning" not in project.save().cli(*EL, "--select", "orders").stderr
    assert project.bookmarks() == {"orders": 5}


def test_progress_aside_can_be_seen_and_removed(project):
    pipeline = after_a_whole_run(project, "cursor")
    pipeline.run(Load(ORDERS), LATER)

    assert (
        'orders (some streams alone): {"cursor": {"at": 6}}'
        in project.cli("state", "get", STATE_ID).stderr
    )
    newest, _ = json.loads(project.cli("state", "history", "--format=json", STATE_ID).stdout)
    assert (newest["state"], newest["aside"][0]["state"]) == (
        {"cursor": {"at": 3}},
        {"cursor": {"at": 6}},
    )
    assert project.cli("state", "list").stdout.split() == [STATE_ID]
    assert list(json.loads(project.cli("state", "export").stdout)) == [STATE_ID]

    project.cli("state", "clear", "--force", "--aside", STATE_ID)
    assert state(project) == {"cursor": {"at": 3}}
    assert pipeline.run(Load(ORDERS), LATER)[0] == [("orders", 6)]
    project.cli("state", "clear", "--force", "--all")
    assert pipeline.run(Load(ORDERS), LATER)[0] == [("orders", 2), ("orders", 6)]


def test_streams_that_may_lean_on_each_other_are_not_sharded(project):
    pipeline = after_a_whole_run(project, "leaning")
    assert pipeline.run(Load(is_sharded=True), LATER) == ([], False)


@pytest.mark.parametrize("style", ["cursor", "leaning", "declared child"])
def test_a_refresh_gives_back_no_position_that_it_forgot(project, style):
    pipeline = after_a_whole_run(project, style)
    project.cli("resync", *PAIR[1:], "users")
    assert ("orders", 2) in pipeline.run(Load(), LATER)[0]
    assert pipeline.rows("usual") == EVERY_ROW


@pytest.mark.parametrize("style", ["bookmarks", "cursor"])
def test_a_load_to_another_place_is_complete_and_takes_nothing_from_the_usual_one(project, style):
    pipeline = after_a_whole_run(project, style)
    pipeline.run(Load(override="scratch"), LATER)
    assert pipeline.run(Load(override="scratch"), LATER)[0] == []
    pipeline.run(Load(override="even"), LATER)
    pipeline.run(Load(), LATER)
    assert pipeline.rows("usual") == pipeline.rows("scratch") == EVERY_ROW


@pytest.mark.parametrize("style", ["bookmarks", "cursor", "declared child"])
@pytest.mark.parametrize("streams", [Load().streams, frozenset({"users"})], ids=["all", "one"])
def test_a_refresh_that_fails_is_finished_by_the_next_run(project, style, streams):
    pipeline = after_a_whole_run(project, style)
    assert not pipeline.run(Load(streams, full_refresh=True, fail=("users", 0)), LATER)[1]
    assert pipeline.rows("usual")["users"] == set()
    pipeline.run(Load(), LATER)
    assert pipeline.rows("usual") == EVERY_ROW


def test_a_refresh_that_sends_nothing_before_it_fails_forgets_nothing(project):
    project.cli(*PAIR)
    rewrite(project, "tap", "sys.exit('no route to the source')")
    project.cli(*PAIR, "--full-refresh", ok=False)
    assert project.bookmarks() == {"users": 3, "orders": 5}


@pytest.mark.parametrize("has_catalog", [True, False])
@pytest.mark.parametrize("outer", [None, "bookmarks"])
def test_a_refresh_leaves_no_stale_offset(project, outer, has_catalog):
    paused, done = ({outer: s} if outer else s for s in ({"since": 0, "offset": 2}, {"since": 2}))
    project.tap["capabilities"] = project.tap["capabilities"] if has_catalog else ["state"]
    project.save().cli("state", "set", "--force", STATE_ID, json.dumps({"singer_state": paused}))
    states = f"for value in {[paused, done]}: emit({{'type': 'STATE', 'value': value}})"
    rewrite(project, "tap", f"record(1)\n{states}")
    project.cli(*PAIR, "--full-refresh")
    assert state(project) == done


@pytest.mark.parametrize("has_catalog", [True, False])
def test_a_merge_keeps_the_keys_of_other_runs_but_no_offset(project, has_catalog):
    project.tap["capabilities"] = project.tap["capabilities"] if has_catalog else ["state"]

    def merged(*values, fails=False):
        states = f"for value in {values}: emit({{'type': 'STATE', 'value': value}})"
        rewrite(project, "tap", f"{states}\nsys.exit({fails})")
        project.save().cli(*PAIR, "--state-strategy=merge", ok=not fails)

    merged({"eu": 1})
    merged({"us": 0, "offset": 2}, {"us": 2})
    assert state(project) == {"eu": 1, "us": 2}
    merged({"us": 2, "offset": 2}, fails=True)
    merged({"us": 4})
    assert state(project) == {"us": 4}


def test_a_refresh_that_is_killed_as_the_loader_gets_its_first_line_is_finished_too(project):
    project.cli(*PAIR)
    rewrite(project, "target", "input(); note('emptied'); forever()")
    with project.started(*PAIR, "--full-refresh") as run:
        noted(project, "emptied")
        run.kill()
    assert project.bookmarks() == {}


def test_refreshing_one_airbyte_stream_keeps_the_position_of_another(project):
    pipeline = after_a_whole_run(project, "airbyte streams")
    project.cli(*EL, "--select", "orders", "--full-refresh")
    assert pipeline.run(Load(), LATER)[0] == [("date", 4), ("users", 5)]


def test_an_airbyte_state_is_saved_only_on_success(project):
    pipeline = after_a_whole_run(project, "airbyte global")
    before = state(project)
    assert pipeline.run(Load(fail=("users", 2)), LATER) == ([("date", 4)], False)
    assert state(project) == before


def test_a_loader_that_overwrites_saves_state_only_on_success(project):
    project.target["config"]["load_method"] = "overwrite"
    body = "state(users=1); wait_for('confirmed'); time.sleep(0.5); sys.exit(1)"
    rewrite(project, "tap", body)
    echo = "emit(json.loads(input())['value']); Path('confirmed').touch(); sys.stdin.read()"
    rewrite(project, "target", echo)
    project.save().cli(*PAIR, ok=False)
    assert project.bookmarks() == {}


def test_resync_reloads_some_streams_through_the_pairs_mappings(project):
    project.document["jobs"] = [{"name": "sync", "tasks": ["tap-shop mask target-files"]}]
    project.add_mappings(mask={"users": {"email": None}}).cli("run", "sync")
    project.source(users=3, orders=6)
    project.cli("resync", *PAIR[1:], "users")
    assert project.rows("users") == [{"id": n} for n in (1, 2, 3, 1, 2, 3)]
    assert project.bookmarks() == {"users": 3, "orders": 5}
    assert "Did you mean 'users'?" in project.cli("resync", *PAIR[1:], "usres", ok=False).stderr


def test_resync_takes_the_other_log_based_streams_along(project):
    project.source({name: {"rows": 2, "method": "LOG_BASED"} for name in ("a", "b")}, c=1)
    project.cli(*PAIR)
    project.source({name: {"rows": 3, "method": "LOG_BASED"} for name in ("a", "b")}, c=2)
    project.cli("resync", *PAIR[1:], "a")
    assert [len(project.rows(stream)) for stream in "abc"] == [5, 3, 1]
