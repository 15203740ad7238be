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


def test_automation_does_not_repeat_the_command_lines_build(shop, instance):
    defs, cursor = shop.define(), None
    tick = Ticks.of_outside_runs(defs, instance)

    def is_requested():
        nonlocal cursor
        tick.stored()
        evaluation = dg.evaluate_automation_conditions(defs, instance, cursor=cursor)
        cursor = evaluation.cursor
        return bool(evaluation.total_requested)

    run_job(defs, "all", instance)
    assert not is_requested()
    shop.source(users=4, orders=5)
    with shop.started("run", "all", env={"HOLD": str(shop.root / "release")}) as run:
        shop.held()
        assert not is_requested(), "dbt is still building"
        shop.write("release", "")
        assert run.wait() == 0
    assert [is_requested(), is_requested()] == [False, False]
    assert stale(defs, instance) == set()

    shop.cli(*RUN)
    assert not is_requested(), "no row is new"
    shop.source(users=5, orders=5)
    shop.cli(*RUN)
    assert is_requested()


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

    assert [event.asset_key for event in materializations(tick.stored())] == [PEOPLE]
    assert tick.stored() == []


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
