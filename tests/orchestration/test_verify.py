"""The verify job, its schedule and its checks, and remedies that lead from one job to another."""

import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from tests.support.dagster import (
    Ticks,
    failure,
    job_names,
    materialize,
    materialized,
    pasted,
    planned,
    run_job,
)

LOAD, VERIFY = "tap_shop_to_target_duckdb", "tap_shop_to_target_duckdb_verify"
USERS = dg.AssetKey(["target-duckdb", "tap-shop", "users"])
CHECK = dg.AssetCheckKey(USERS, "matches_source")


def defined(warehouse):
    warehouse.save().inline("prepare")
    return build_meltano_definitions(warehouse.root)


def verdicts(events):
    checks = (each for each in events if isinstance(each, dg.AssetCheckEvaluation))
    return {c.asset_key.path[-1]: c.passed for c in checks if c.check_name == CHECK.name}


def checked(result):
    return verdicts(result.get_asset_check_evaluations())


def launch(defs, job, run_config, instance):
    return defs.resolve_job_def(job).execute_in_process(run_config, instance=instance)


@pytest.mark.slow
def test_a_lost_row_fails_its_check_until_the_printed_remedy_mends_it(warehouse, instance):
    defs = defined(warehouse)
    first = run_job(defs, LOAD, instance)
    assert not [each for each in planned(instance, first.run_id) if CHECK.name in each]
    warehouse.sql("DELETE FROM raw.users WHERE id = 1")

    result = run_job(defs, VERIFY, instance, ok=False)

    assert checked(result) == {"users": False, "orders": True}
    stored = instance.get_latest_asset_check_evaluation_record(CHECK).evaluation
    assert (stored.passed, stored.metadata["meltano/verify/missing"].value) == (False, 1)
    assert checked(materialize(defs, instance=instance)) == {"users": False}
    assert checked(launch(defs, VERIFY, pasted(failure(result)), instance)) == {"users": True}
    assert warehouse.count("users") == 3
    assert checked(materialize(defs, instance=instance)) == {}


@pytest.mark.slow
def test_the_annotation_schedules_it_with_its_options(warehouse, instance):
    wanted = {"cron": "@weekly", "repair": True, "deleted": "remove"}
    warehouse.annotate(warehouse.tap, verify=wanted)
    defs = defined(warehouse)
    run_job(defs, LOAD, instance)
    warehouse.sql("DELETE FROM raw.users WHERE id = 1")
    warehouse.source(users=3, orders=4)
    [schedule] = defs.schedules

    with dg.instance_for_test() as stored:  # A schedule's context takes no other.
        [request] = schedule.evaluate_tick(dg.build_schedule_context(stored)).run_requests
    result = launch(defs, schedule.job_name, request.run_config, instance)

    assert (schedule.cron_schedule, schedule.default_status.name) == ("0 0 * * 0", "RUNNING")
    assert checked(result) == {"users": True, "orders": True}
    assert (warehouse.count("users"), warehouse.count("orders")) == (3, 4)
    assert "Did you mean 'remove'?" in failure(run_job(defs, VERIFY, ok=False, deleted="remov"))


@pytest.mark.slow
def test_the_command_lines_verify_is_the_same_check_and_a_resync_lifts_it(warehouse, instance):
    defs = defined(warehouse)
    tick = Ticks.of_outside_runs(defs, instance)
    warehouse.run()
    warehouse.sql("DELETE FROM raw.users WHERE id = 1")
    warehouse.verify(ok=False)

    assert verdicts(tick.stored()) == {"users": False, "orders": True}
    assert checked(materialize(defs, [], checks=[CHECK], ok=False)) == {"users": False}
    assert checked(run_job(defs, LOAD, resync={"tap-shop": ["users"]})) == {}
    assert checked(run_job(defs, LOAD)) == {}


@pytest.mark.slow
def test_the_remedy_for_a_deleted_warehouse_keeps_the_runs_environment(warehouse, instance):
    loader = {"name": "target-duckdb", "config": {"filepath": "prod.duckdb"}}
    prod = {"name": "prod", "config": {"plugins": {"loaders": [loader]}}}
    warehouse.document["environments"].append(prod)
    defs = defined(warehouse)
    run_job(defs, LOAD, instance, environment="prod")
    (warehouse.root / "prod.duckdb").unlink()

    refused = run_job(defs, LOAD, instance, ok=False, environment="prod")
    result = launch(defs, LOAD, pasted(failure(refused)), instance)

    facts = materialized(result)["target-duckdb/tap-shop/orders"]
    assert (facts["dagster/table_name"], facts["dagster/row_count"]) == ("prod.raw.orders", 5)
    assert not (warehouse.root / "dev.duckdb").exists()


def test_a_loader_that_cannot_be_looked_into_has_no_job_and_no_check(project, define):
    defs = define()

    assert job_names(defs) == {"tap_shop_to_target_files"}
    assert {key.name for key in defs.resolve_asset_graph().asset_check_keys} == {
        "columns_unchanged"
    }


@pytest.mark.parametrize(
    ("wanted", "fault"),
    [
        ({"cron": "often"}, "cannot keep the interval 'often'"),
        ({"cron": "@daily", "deleted": "drop"}, "report, ignore, mark"),
        ({"cron": "@daily", "repiar": True}, "Did you mean 'repair'?"),
    ],
)
def test_a_faulty_annotation_is_reported_and_schedules_nothing(project, define, wanted, fault):
    project.tap["annotations"] = {"dagster": {"verify": wanted}}

    with pytest.warns(MeltanoProjectWarning, match=fault):
        assert not define(prepare=False).schedules
