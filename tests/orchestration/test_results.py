"""What a load tells Dagster of each stream."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest

from meltano_dagster import StreamReference
from meltano_dagster.orchestration.execution.step import ProgressReports
from meltano_dagster.runtime.events import Progress, StreamProgress
from tests.support.dagster import (
    ROWS,
    failure,
    materialize,
    materialized,
    observed,
    rows,
    run_job,
)
from tests.support.marks import further
from tests.support.project import STATE_ID, wait_until
from tests.support.timed import Timed, ago

PAIR = "target-files/tap-shop"


def key(stream):
    return dg.AssetKey(["target-files", "tap-shop", stream])


def checks(result):
    return {each.asset_key.path[-1]: each for each in result.get_asset_check_evaluations()}


def version(instance, asset):
    event = instance.get_latest_materialization_event(asset).asset_materialization
    return event.tags["dagster/data_version"]


def test_each_stream_has_its_own_time_size_and_requests(project, define, instance):
    timer = {"type": "timer", "metric": "http_request_duration", "tags": {"stream": "orders"}}
    project.tap["config"]["say"] = [f"INFO METRIC: {json.dumps(timer)}"] * 2
    result = materialize(define(), instance=instance)

    users, orders = (materialized(result)[f"{PAIR}/{name}"] for name in ("users", "orders"))
    assert 0 < users["meltano/bytes_sent"] < orders["meltano/bytes_sent"]
    assert users["meltano/stream_seconds"] <= users["meltano/duration_seconds"]
    assert (users.get("meltano/http_requests"), orders["meltano/http_requests"]) == (None, 2)
    assert users["meltano/verified"] is False
    assert users["meltano/why_unverified"]
    messages = [entry.user_message for entry in instance.all_logs(result.run_id)]
    assert sum("waiting for the extractor" in message for message in messages) == 1


def test_a_long_and_wide_load_has_few_and_short_reports_of_progress():
    reports, texts = ProgressReports(), []
    for seconds in [*range(600), *range(600, 86_400, 60)]:
        streams = {f"s{number}": StreamProgress(seconds, 1.0) for number in range(30)}
        texts += filter(None, [reports.report(Progress("pair", seconds, streams))])

    assert 30 < len(texts) < 50
    assert {len(text.splitlines()) for text in texts} == {12}
    assert reports.report(Progress("pair", 10**6, streams))
    assert reports.report(Progress("pair", 10**7, streams)) is None


@pytest.mark.slow
@pytest.mark.parametrize("stalled", ["tap", further("target")])
def test_a_load_that_stalls_says_for_whom_again_and_again(project, define, stalled):
    plugin = getattr(project, stalled)
    plugin["config"]["hold"] = "release"
    defs, waiting = define(), f"is waiting for '{plugin['name']}'."

    def reports():
        entries = (each for run in instance.get_runs() for each in instance.all_logs(run.run_id))
        return sum(waiting in entry.user_message for entry in entries)

    with dg.instance_for_test() as instance, ThreadPoolExecutor() as pool:
        running = pool.submit(materialize, defs, instance=instance)
        try:
            wait_until(lambda: reports() >= 2, pause=0.5)
        finally:
            project.write("release", "")
        assert rows(running.result()) == {"users": 3, "orders": 5}


def test_a_stream_that_landed_before_another_failed_is_materialized(project, define):
    project.tap["config"]["fail_in"] = "orders"
    result = materialize(define(), ok=False)

    assert rows(result) == {"users": 3}
    assert list(observed(result)) == [f"{PAIR}/orders"]
    assert observed(result)[f"{PAIR}/orders"][ROWS] == 1
    assert "'tap-shop' failed with exit code 1" in failure(result)
    assert "the source broke in orders" in failure(result)
    assert project.bookmarks() == {"users": 3, "orders": 1}


def test_a_stream_that_the_tap_never_spoke_of_says_so(project, define):
    project.write("bin/forbidden", '#!/bin/sh\nbin/tap "$@" | grep -v "^..type.*orders"\n')
    project.tap["executable"] = "bin/forbidden"
    defs = define()

    facts = materialized(materialize(defs))

    assert "sent nothing" in facts[f"{PAIR}/orders"]["meltano/silent"]
    assert "meltano/silent" not in facts[f"{PAIR}/users"]


@pytest.mark.parametrize("job", ["tap_shop_to_target_files", "load"])
def test_a_stream_with_no_new_rows_keeps_its_data_version(project, define, instance, job):
    project.document["jobs"] = [{"name": "load", "tasks": ["tap-shop target-files"]}]
    defs = define()

    def changed(**options):
        before = {name: version(instance, key(name)) for name in ("users", "orders")}
        run_job(defs, job, instance, **options)
        return {name for name, old in before.items() if version(instance, key(name)) != old}

    run_job(defs, job, instance)
    assert changed() == set()
    project.source(users=4, orders=5)
    assert changed() == {"users"}
    project.source(users=0, orders=5)
    assert changed(full_refresh=True) == {"users", "orders"}


@pytest.mark.parametrize("loaded_by", ["a failed run", "the command line"])
def test_rows_that_dagster_has_not_told_of_change_the_version(project, define, instance, loaded_by):
    defs = define()
    materialize(defs, instance=instance)
    users, orders = version(instance, key("users")), version(instance, key("orders"))
    project.source(users=3, orders=6)
    if loaded_by == "a failed run":
        failing = {"settings": {"tap-shop": {"fail_in": "orders"}}, "keep_usual_state": True}
        materialize(defs, instance=instance, ok=False, **failing)
    else:
        project.cli("run", "tap-shop", "target-files")

    assert rows(materialize(defs, instance=instance)) == {"users": 0, "orders": 0}
    assert version(instance, key("orders")) != orders
    assert version(instance, key("users")) == users


def test_rows_that_are_only_read_again_keep_the_version_and_a_late_one_does_not(
    project, define, instance
):
    project.tap["annotations"] = {"dagster": {"lookback": "15m"}}
    timed = Timed(project)
    timed.add(4, at=ago(minutes=1))
    timed.run()
    defs = define()

    def version_after_a_run():
        assert rows(materialize(defs, instance=instance))["users"]
        return version(instance, key("users"))

    first = version_after_a_run()
    assert version_after_a_run() == first
    timed.add(5, at=ago(minutes=5))
    timed.run()  # Dagster does not hear of this row, which moves no bookmark.
    second = version_after_a_run()
    assert second != first
    timed.add(6, at=ago(minutes=5))
    project.write("source.json", json.dumps(timed.tables))
    third = version_after_a_run()
    assert second != third == version_after_a_run()


def test_a_bookmark_that_moves_with_no_rows_keeps_the_version(project, define, instance):
    state = {"type": "STATE", "value": {"bookmarks": {"users": {"at": "NOW"}}}}
    code = f"import time; print({json.dumps(state)!r}.replace('NOW', str(time.time())))"
    project.write("bin/clock", f"#!{sys.executable} -IS\n{code}\n")
    project.tap |= {"executable": "bin/clock", "capabilities": ["state"]}
    defs, whole = define(), dg.AssetKey(["target-files", "tap-shop"])

    materialize(defs, instance=instance)
    first = version(instance, whole)
    materialize(defs, instance=instance)

    assert version(instance, whole) == first


def test_a_change_fails_the_check_on_every_run_until_it_is_accepted(project, define):
    defs = define()
    materialize(defs)
    project.source(users={"rows": 3, "columns": {"id": "integer"}}, orders=5)

    first, again = checks(materialize(defs)), checks(materialize(defs))

    assert first["orders"].passed
    assert (first["users"].passed, again["users"].passed) == (False, False)
    assert again["users"].severity == dg.AssetCheckSeverity.WARN
    assert "email" in again["users"].description
    assert "accept_changes: true" in again["users"].description
    assert checks(materialize(defs, accept_changes=True))["users"].passed
    assert checks(materialize(defs))["users"].passed


@pytest.mark.parametrize("shards", [1, 2])
def test_a_vanished_stream_is_not_materialized_and_fails_its_check(project, define, shards):
    project.source(users=3, orders=5, refunds=1)
    project.tap["annotations"] = {"dagster": {"shards": shards, "independent_streams": True}}
    defs = define()
    materialize(defs)
    project.source(users=4, refunds=1)

    @dg.asset(deps=[key("users")], ins={"orders": dg.AssetIn(key("orders"))})
    def report(orders: StreamReference) -> None:
        assert orders.table == "raw.orders"

    result = materialize(dg.Definitions.merge(defs, dg.Definitions([report])))

    assert "report" in materialized(result), "a green run has skipped what reads the streams"
    outputs = [event.step_output_data for event in result.all_events if event.is_successful_output]
    assert all(each.type_check_data for each in outputs), "the UI could not show this run's log"
    assert rows(result) == {"users": 1, "refunds": 0}
    verdicts = [(e.asset_key.path[-1], e.passed) for e in result.get_asset_check_evaluations()]
    assert sorted(verdicts) == [("orders", False), ("refunds", True), ("users", True)]


def test_a_step_that_loads_none_of_its_streams_fails(project, define):
    result = materialize(define(), ok=False, settings={"tap-shop": {"_select": ["usrs.*"]}})

    assert "has loaded none of these assets' streams" in failure(result)


def test_checks_alone_move_no_data_and_notice_a_lost_stream(project, define):
    defs = define()
    materialize(defs)
    project.source(users=3)
    both = [dg.AssetCheckKey(key(name), "columns_unchanged") for name in ("users", "orders")]

    found = checks(materialize(defs, [], checks=both))

    assert (found["users"].passed, found["orders"].passed) == (True, False)
    assert len(project.tap_calls()) == 1


def test_a_downstream_asset_gets_a_typed_reference(project, define):
    seen = []

    @dg.asset(ins={"users": dg.AssetIn(key("users"))})
    def report(users: StreamReference) -> None:
        seen.append(users)

    defs = dg.Definitions.merge(define(), dg.Definitions([report]))
    elsewhere = {"target-files": {"default_target_schema": "eu"}}
    materialize(defs, state_id_suffix="eu", settings=elsewhere)
    project.source(users=7, orders=5)
    project.cli("run", "tap-shop", "target-files")
    materialize(defs, [report.key])

    assert seen == [
        StreamReference("users", "eu.users", {"offset": 3}, f"{STATE_ID}:eu"),
        StreamReference("users", "raw.users", {"offset": 7}, STATE_ID),
    ]
