"""A run on the command line shows in Dagster as the same run from a job does."""

import json
import sqlite3
import time
from contextlib import closing
from hashlib import sha256

import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import (
    Automation,
    Ticks,
    materializations,
    materialize,
    materialized,
    observed,
    red,
    run_job,
    stale,
)
from tests.support.dbt import DbtProject, node, source
from tests.support.project import Project

RUN = ("run", "tap-shop", "target-files")
USERS, ORDERS = (dg.AssetKey(["target-files", "tap-shop", name]) for name in ("users", "orders"))
PEOPLE = dg.AssetKey("people")
MODELS = {"people", "vips"}


@pytest.fixture
def shop(tmp_path):
    """A project whose model `people` reads `users`, and is built on new rows."""
    project = DbtProject(tmp_path / "shop")
    project.dbt = project.add_dbt(annotations={"dagster": {"automation": "on_new_rows"}})
    users = source("users")
    people = node("model", "people", users, raw_code="select 1")
    project.write_manifest(users, people, node("model", "vips", people, raw_code="select 2"))
    project.document["jobs"] = [
        {"name": "all", "tasks": ["tap-shop target-files", "dbt-duckdb:build"]}
    ]
    return project


def told(events):
    """What events say, without the times."""
    said = []
    for event in events:
        facts = {name: v.value for name, v in event.metadata.items() if "seconds" not in name}
        if isinstance(event, dg.AssetCheckEvaluation):
            facts |= {"passed": event.passed, "description": event.description}
        said.append((event.asset_key.path[-1], type(event).__name__, facts))
    return sorted(said, key=lambda each: each[:2])


def events_of(result):
    made = (event.materialization for event in result.get_asset_materialization_events())
    seen = result.get_asset_observation_events()
    observations = (event.event_specific_data.asset_observation for event in seen)
    return [*made, *observations, *result.get_asset_check_evaluations()]


def test_the_same_loads_give_the_same_events_wherever_they_run(project, define, instance, tmp_path):
    define()
    twin = Project(tmp_path / "twin")
    twin.inline("prepare")
    tick = Ticks.of_outside_runs(
        build_meltano_definitions(twin.root), dg.DagsterInstance.ephemeral()
    )
    drifted = {"users": {"rows": 4, "columns": {"id": "string", "age": "integer"}}, "orders": 5}
    steps = [
        ({"users": 3, "orders": 5}, None),
        (drifted, None),
        ({"users": {**drifted["users"], "rows": 6}, "orders": 9}, "orders"),
    ]

    for streams, fail_in in steps:
        for each in (project, twin):
            each.source(streams)
            each.tap["config"]["fail_in"] = fail_in or "nothing"
            each.save()
        result = materialize(define(prepare=False), instance=instance, ok=not fail_in)
        twin.cli(*RUN, ok=not fail_in)
        outside = tick.stored()

        assert told(outside) == told(events_of(result))
    assert [kind for _, kind, _ in told(outside)] == [
        "AssetObservation",
        "AssetCheckEvaluation",
        "AssetMaterialization",
    ]
    assert "age" in [
        column.name for column in outside[0].metadata["dagster/column_schema"].value.columns
    ]


def test_a_failed_load_turns_its_streams_red_until_they_load(project, define, instance):
    project.tap["settings"] = [{"name": "fail_in"}]
    tick = Ticks.of_outside_runs(define(), instance)
    tick()

    project.cli(*RUN)
    project.source(users=4, orders=9)
    project.cli(*RUN, env={"TAP_SHOP_FAIL_IN": "orders"}, ok=False)
    for _ in range(3):
        tick.stored()

    causes = red(instance, USERS, ORDERS)
    assert list(causes) == ["orders"]
    assert "the source broke in orders" in causes["orders"]
    assert len(instance.get_runs()) == 1
    project.cli(*RUN)
    tick.stored()
    assert red(instance, USERS, ORDERS) == {}


def test_a_failure_that_was_mended_before_the_tick_leaves_nothing_red(project, define, instance):
    project.tap["settings"] = [{"name": "fail_in"}]
    tick = Ticks.of_outside_runs(define(), instance)
    project.cli(*RUN, env={"TAP_SHOP_FAIL_IN": "users"}, ok=False)
    project.cli(*RUN)

    for _ in range(2):
        tick.stored()

    assert red(instance, USERS, ORDERS) == {}


def test_a_load_that_never_started_turns_all_of_its_streams_red(project, define, instance):
    tick = Ticks.of_outside_runs(define(), instance)
    project.write("bin/tap", "#!/bin/sh\nexit 1\n")
    project.cli(*RUN, "--refresh-catalog", ok=False)

    users, _ = tick.stored()

    assert "The load failed." in users.description
    assert set(red(instance, USERS, ORDERS)) == {"users", "orders"}


def test_a_load_that_a_variable_sends_elsewhere_leaves_the_assets_alone(project, define, instance):
    project.target["settings"] = [{"name": "default_target_schema"}]
    tick = Ticks.of_outside_runs(define(), instance)

    def tables_after(schema):
        project.cli(*RUN, "--full-refresh", env={"TARGET_FILES_DEFAULT_TARGET_SCHEMA": schema})
        made = materializations(tick.stored())
        return [event.metadata["dagster/table_name"].value for event in made]

    assert tables_after("raw") == ["raw.users", "raw.orders"]
    assert tables_after("scratch") == []
    project.target["config"]["default_target_schema"] = "moved"
    tick.defs = define()
    assert tables_after("moved") == ["moved.users", "moved.orders"]


def test_accepting_a_change_on_the_command_line_passes_the_check(project, define, instance):
    tick = Ticks.of_outside_runs(define(), instance)
    project.cli(*RUN)
    project.source(users={"rows": 3, "columns": {"id": "integer"}}, orders=5)

    def passes_after(*words):
        project.cli(*words)
        checks = [each for each in tick.stored() if isinstance(each, dg.AssetCheckEvaluation)]
        return [each.passed for each in checks if each.asset_key == USERS][-1]

    assert not passes_after(*RUN, "--refresh-catalog")
    assert passes_after("accept", "tap-shop", "target-files")


def test_the_stored_remedy_for_drift_suits_an_extractor_with_no_catalog(project):
    project.tap["capabilities"] = ["state"]
    project.save().inline(*RUN)
    project.source(users={"rows": 4, "columns": {"id": "integer"}}, orders=5)
    project.inline(*RUN)

    def problems():
        [status] = json.loads(project.inline("status", "--format", "json"))
        return status["problems"]

    [drift] = problems()
    project.source(users={"rows": 5, "columns": {"id": "integer"}}, orders=5)
    project.cli(*drift["remedy"].split("`")[1].split()[1:])
    assert problems() == []


def in_sync(shop, instance):
    """The sensor and automation, once everything has been made."""
    defs = shop.define()
    sensor, automation = Ticks.of_outside_runs(defs, instance), Automation(defs, instance)
    run_job(defs, "all", instance)
    assert (sensor.stored(), automation()) == ([], set())
    return sensor, automation


@pytest.mark.parametrize("condition", ["on_new_rows", "eager"])
def test_no_tick_among_the_reports_of_a_load_and_its_build_repeats_that(shop, instance, condition):
    shop.dbt["annotations"]["dagster"]["automation"] = condition
    sensor, automation = in_sync(shop, instance)
    requests = []

    def tick_after(entry):
        if entry.asset_materialization:
            requests.append((entry.asset_materialization.asset_key.path[-1], automation()))

    store = instance.handle_new_event
    instance.handle_new_event = lambda entry, *a, **k: (store(entry, *a, **k), tick_after(entry))
    shop.source(users=4, orders=5)
    shop.cli("run", "all")
    sensor.stored()
    shop.source(users=5, orders=5)
    shop.inline(*RUN)
    shop.inline("run", "dbt-duckdb:build")
    sensor.stored()

    assert requests == [(name, set()) for name in ("users", "orders", "people", "vips")] * 2
    assert automation() == set()
    assert stale(sensor.defs, instance) == set()


def test_a_tick_that_sees_a_build_and_later_rows_builds_again(shop, instance):
    sensor, automation = in_sync(shop, instance)
    shop.inline(*RUN)
    sensor.stored()
    assert automation() == set(), "no row is new"

    shop.source(users=4, orders=5)
    shop.inline("run", "all")
    shop.source(users=5, orders=5)
    shop.inline(*RUN)
    sensor.stored()
    assert automation() == MODELS

    # The next tick also finds that it has just asked for them.
    materialize(sensor.defs, sorted(MODELS), instance)
    shop.source(users=6, orders=5)
    materialize(sensor.defs, [USERS], instance)
    assert automation() == MODELS

    materialize(sensor.defs, sorted(MODELS), instance)
    shop.inline(*RUN)
    sensor.stored()
    assert [automation(), automation()] == [set(), set()]


@pytest.mark.parametrize("is_killed", [False, True], ids=["it ends", "it is killed"])
def test_a_load_is_reported_once_the_dbt_after_it_is_over(shop, instance, is_killed):
    sensor, automation = in_sync(shop, instance)
    shop.source(users=4, orders=5)

    with shop.started("run", "all", env={"HOLD": str(shop.root / "release")}) as run:
        shop.held()
        [status] = json.loads(shop.inline("status", "--format", "json"))
        assert (status["outcome"], status["rows"]) == ("succeeded", 1)
        assert (sensor.stored(), automation()) == ([], set())
        shop.inline("el", "tap-shop", "target-files", "--select", "orders")
        assert [each.asset_key for each in materializations(sensor.stored())] == [ORDERS]
        if is_killed:
            run.kill()
        else:
            shop.write("release", "")
        run.wait()
    sensor.stored()

    loaded = instance.get_latest_materialization_event(USERS).asset_materialization
    assert loaded.metadata["meltano/rows_sent"].value == 1
    assert automation() == (MODELS if is_killed else set())
    assert sensor.stored() == []


def test_a_tick_whose_cursor_was_lost_stores_no_build_twice(shop, instance):
    sensor, _ = in_sync(shop, instance)
    shop.inline("run", "all")
    before = sensor.cursor
    sensor()  # As when it is previewed in the UI, or the daemon stops.
    sensor.cursor = before

    checks = sensor.stored()

    assert [each.asset_key for each in checks] == [USERS, ORDERS]
    assert len(instance.fetch_materializations(PEOPLE, limit=5).records) == 2
    assert [run.job_name for run in instance.get_runs()] == ["outside_dagster", "all"]


@pytest.mark.parametrize("built_by", ["a job", "the command line"])
def test_models_stay_in_sync_until_a_load_brings_rows(shop, instance, built_by):
    defs = shop.define()
    tick = Ticks.of_outside_runs(defs, instance)
    if built_by == "a job":
        run_job(defs, "all", instance)
    else:
        shop.cli("run", "all")
    tick.stored()

    materialize(defs, [USERS], instance)
    assert stale(defs, instance) == set()
    shop.source(users=4, orders=5)
    materialize(defs, [USERS], instance)
    assert stale(defs, instance) == {"people"}


def test_a_model_that_fails_on_the_command_line_turns_red(shop, instance):
    defs = shop.define()
    results = [{"unique_id": "model.shop.people", "status": "error", "message": "No such column."}]
    text = json.dumps({"metadata": {}, "results": results})
    script = f"T=${{DBT_TARGET_PATH:-target}}; mkdir -p $T; echo '{text}' > $T/run_results.json"
    shop.write("bin/dbt", f"#!/bin/sh\n{script}\nexit 1\n")
    shop.cli("run", "dbt-duckdb:build", ok=False)

    Ticks.of_outside_runs(defs, instance).stored()

    assert "No such column." in red(instance, PEOPLE)["people"]


def test_a_build_that_the_last_release_stored_is_reported_once(shop, instance):
    defs = shop.define()
    shop.cli("state", "set", "--force", "any", '{"singer_state": {}}')
    at = time.time_ns() // 1000
    built = ["a-run", at, {"unique_id": "model.shop.people", "status": "success", "message": ""}]
    record = {"latest": at, "results": {"dbt-duckdb": {"model.shop.people": built}}}
    with closing(sqlite3.connect(shop.root / ".meltano/meltano.db")) as database, database:
        database.execute(
            "INSERT INTO plugin_settings (namespace, name, description) VALUES (?, ?, ?)",
            [
                "meltano-dagster.dbt-builds",
                sha256(b"dev").hexdigest(),
                json.dumps({"format": 1, "key": "dev", "record": record}),
            ],
        )
    tick = Ticks.of_outside_runs(defs, instance)
    tick.cursor = json.dumps({"format": 2, "loads": "[1, 0, null, []]", "builds": str(at - 1)})

    for _ in range(2):
        tick.stored()
        assert len(instance.fetch_materializations(PEOPLE, limit=5).records) == 1


def test_a_one_off_leaves_the_assets_as_they_were_and_still_runs_what_follows(shop, instance):
    shop.dbt["settings"].append({"name": "target_schema"})
    defs = shop.define()
    materialize(defs, instance=instance)
    before = instance.get_latest_materialization_events([USERS, PEOPLE])
    scratch = {
        "target-files": {"destination": "out/scratch", "default_target_schema": "scratch"},
        "dbt-duckdb": {"target_schema": "scratch"},
    }

    result = materialize(defs, instance=instance, settings=scratch)

    assert materialized(result) == {}
    assert instance.get_latest_materialization_events([USERS, PEOPLE]) == before
    facts = observed(result)["target-files/tap-shop/users"]
    assert (facts["meltano/rows_sent"], facts["meltano/one_off/table_name"]) == (3, "scratch.users")
    assert not {"dagster/table_name", "meltano/verified", "meltano/bookmark"} & facts.keys()
    assert "people" in observed(result)
