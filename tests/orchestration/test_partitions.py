"""Windows of time, against a tap that honours its dates."""

import json
import sys

import dagster as dg
import pytest

from meltano_dagster import (
    DagsterMeltanoTranslator,
    MeltanoResource,
    MeltanoStateIOManager,
    meltano_assets,
)
from tests.support.dagster import failure, materialize, materialized, observed, rows, run_job

TAP = """
import json, sys
def option(name):
    return json.load(open(sys.argv[sys.argv.index(name) + 1])) if name in sys.argv else {}
schema = {"type": "object", "properties": {"id": {"type": "integer"}, "at": {"type": "string"}}}
if "--discover" in sys.argv:
    entries = [{"tap_stream_id": n, "stream": n, "schema": schema} for n in ("events", "visits")]
    print(json.dumps({"streams": entries}))
    sys.exit()
config, state = option("--config"), option("--state") or {"bookmarks": {}}
for name in [s["stream"] for s in option("--catalog")["streams"] if s["selected"]]:
    print(json.dumps({"type": "SCHEMA", "stream": name, "schema": schema, "key_properties": []}))
    after = state["bookmarks"].get(name, {}).get("at", "")
    for number in range(10):  # At midnight and at noon, from March 1 to 5.
        at = f"2024-03-0{number // 2 + 1}T{number % 2 * 12:02}:00:00Z"
        if config.get("since", "") <= at < config.get("until", "9") and at > after:
            row = {"id": number, "at": at}
            print(json.dumps({"type": "RECORD", "stream": name, "record": row}))
            state["bookmarks"][name] = {"at": at}
    print(json.dumps({"type": "STATE", "value": state}))
"""
BACKFILL = {
    "cadence": "daily",
    "start": "2024-03-01",
    "start_setting": "since",
    "end_setting": "until",
}
DAILY = dg.DailyPartitionsDefinition("2024-03-01")
EVENTS = dg.AssetKey(["target-files", "tap-shop", "events"])
RESOURCES = {"meltano": MeltanoResource(), "meltano_state": MeltanoStateIOManager()}


@pytest.fixture(autouse=True)
def dated_tap(project):
    project.write("bin/tap", f"#!{sys.executable} -IS{TAP}")
    project.tap["settings"] = [{"name": "since"}, {"name": "until"}]


def loaded(project, stream="events"):
    return [row["id"] for row in project.rows(stream)]


def own_assets(project, given, partitions=DAILY):
    project.save().cli("prepare")

    @meltano_assets(
        project=project.root,
        extractor="tap-shop",
        loader="target-files",
        partitions_def=partitions,
    )
    def shop(context: dg.AssetExecutionContext, meltano: MeltanoResource):
        yield from meltano.run(context=context, **given(context))

    return dg.Definitions([shop], jobs=[dg.define_asset_job("load")], resources=RESOURCES)


def with_job(defs):
    return dg.Definitions.merge(defs, dg.Definitions(jobs=[dg.define_asset_job("load")]))


def test_a_backfills_windows_tile_the_rows_and_leave_the_bookmark_alone(project, define):
    project.tap["annotations"] = {"dagster": {"backfill": BACKFILL}}
    defs = define()
    materialize(defs)
    before = project.cli("state", "get", "dev:tap-shop-to-target-files").stdout

    for day in ("2024-03-03", "2024-03-02"):
        result = run_job(defs, "tap_shop_to_target_files_backfill", partition_key=day)

    assert loaded(project) == [*range(10), 4, 5, 2, 3]
    assert rows(result) == {"events": 2, "visits": 2}
    assert "meltano/bookmark" not in materialized(result)["target-files/tap-shop/events"]
    assert project.cli("state", "get", "dev:tap-shop-to-target-files").stdout == before
    assert json.loads(before)["singer_state"]["bookmarks"]["events"]["at"].startswith("2024-03-05")


def test_a_partitioned_stream_loads_a_window_or_a_range_and_marks_just_those(
    project, define, instance
):
    project.tap["annotations"] = {"dagster": {"backfill": {**BACKFILL, "partitioned": True}}}
    defs = with_job(define())
    days = {
        "dagster/asset_partition_range_start": "2024-03-03",
        "dagster/asset_partition_range_end": "2024-03-04",
    }

    run_job(defs, "load", instance, partition_key="2024-03-01")
    result = run_job(defs, "load", instance, tags=days)

    assert loaded(project) == [0, 1, 4, 5, 6, 7]
    facts = materialized(result)["target-files/tap-shop/events"]
    assert "meltano/rows_sent" not in facts
    assert facts["meltano/whole_range/rows_sent"] == 4
    assert facts["meltano/whole_range/partitions"] == "2024-03-03 to 2024-03-04"
    log = "\n".join(entry.user_message for entry in instance.all_logs(result.run_id))
    assert "from 2024-03-03 00:00:00+00:00 until 2024-03-05 00:00:00+00:00" in log
    assert instance.get_materialized_partitions(EVENTS) == {f"2024-03-0{n}" for n in (1, 3, 4)}
    assert project.cli("state", "list").stdout == ""


def test_a_job_that_loads_everything_marks_no_partition(project, define, instance):
    project.tap["annotations"] = {"dagster": {"backfill": {**BACKFILL, "partitioned": True}}}
    project.document["jobs"] = [{"name": "all", "tasks": ["tap-shop target-files"]}]

    result = run_job(define(), "all", instance)

    assert materialized(result) == {}
    assert observed(result)["target-files/tap-shop/events"]["meltano/rows_sent"] == 10


def test_your_own_function_may_pass_the_partition(project, instance):
    def window(context):
        times = context.partition_time_window
        since, until = (f"{each:%F}" for each in times)
        return {"settings": {"tap-shop": {"since": since}}, "env": {"TAP_SHOP_UNTIL": until}}

    defs = own_assets(project, window)
    for day in ("2024-03-04", "2024-03-02"):
        run_job(defs, "load", instance, partition_key=day)

    assert loaded(project) == [6, 7, 2, 3]
    assert instance.get_materialized_partitions(EVENTS) == {"2024-03-02", "2024-03-04"}


@pytest.mark.parametrize(
    "given", [{}, {"settings": {"tap-shop": {"api_token": "key-of-2024", "page_size": 50}}}]
)
def test_a_partition_that_the_tap_is_not_told_of_is_refused(project, instance, given):
    defs = own_assets(project, lambda _: given)

    result = run_job(defs, "load", instance, ok=False, partition_key="2024-03-02")

    assert "nothing tells it which partition" in failure(result)
    assert loaded(project) == []


def test_your_own_function_may_pass_a_partition_of_another_kind(project, instance):
    def by_end(context):
        return {"env": {"TAP_SHOP_UNTIL": {"early": "2024-03-02"}[context.partition_key]}}

    defs = own_assets(project, by_end, dg.StaticPartitionsDefinition(["early", "late"]))
    run_job(defs, "load", instance, partition_key="early")

    assert loaded(project) == [0, 1]
    assert instance.get_materialized_partitions(EVENTS) == {"early"}


@pytest.mark.parametrize(
    ("partitions", "key", "given"),
    [
        (dg.DailyPartitionsDefinition("01mar24", fmt="%d%b%y"), "02Mar24", {"day": "02Mar24"}),
        (DAILY, "2024-03-02", {"day": "3/2/24"}),
        (DAILY, "2024-03-02", {"url": "https://ann:hunter2@shop.test/2024-03-02"}),
        (dg.StaticPartitionsDefinition(["acme"]), "acme", {"api_token": "of-that-customer"}),
    ],
)
def test_a_partition_may_be_passed_in_any_form(project, partitions, key, given):
    defs = own_assets(project, lambda _: {"settings": {"tap-shop": given}}, partitions)
    assert rows(run_job(defs, "load", partition_key=key))


def test_the_time_of_a_partition_with_two_dimensions_is_its_window(project):
    project.tap["annotations"] = {"dagster": {"backfill": BACKFILL}}
    both = dg.MultiPartitionsDefinition({"day": DAILY, "in": dg.StaticPartitionsDefinition(["eu"])})
    key, given = dg.MultiPartitionKey({"day": "2024-03-02", "in": "eu"}), {}
    defs = own_assets(project, lambda _: given, both)

    assert "nothing tells it" in failure(run_job(defs, "load", ok=False, partition_key=key))
    given["settings"] = {"tap-shop": {"region": "eu"}}
    run_job(defs, "load", partition_key=key)
    assert loaded(project) == [2, 3]


def test_a_window_cannot_stand_for_partitions_of_another_kind(project):
    project.tap["annotations"] = {"dagster": {"backfill": BACKFILL}}
    defs = own_assets(project, lambda _: {}, dg.StaticPartitionsDefinition(["eu", "us"]))

    result = run_job(defs, "load", ok=False, partition_key="eu")

    assert "nothing tells it which partition" in failure(result)


def test_streams_that_a_translator_leaves_unpartitioned_stay_incremental(project, define):
    class DailyEvents(DagsterMeltanoTranslator):
        def get_asset_spec(self, data):
            spec = super().get_asset_spec(data)
            return spec.replace_attributes(partitions_def=DAILY) if spec.key == EVENTS else spec

    project.tap["annotations"] = {"dagster": {"backfill": BACKFILL, "independent_streams": True}}
    defs = with_job(define(translator=DailyEvents()))

    for day in ("2024-03-02", "2024-03-01"):
        run_job(defs, "load", partition_key=day)

    assert loaded(project) == [2, 3, 0, 1]
    assert loaded(project, "visits") == list(range(10))
