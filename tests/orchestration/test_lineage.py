"""Jobs with dbt in them: what they plan, and the order that they give the graph."""

import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import as_the_ui_has_them, materialize, planned, run_job
from tests.support.dbt import DbtProject, node, parents, source

EXPORTED = "target-crm/tap-export/users"


@pytest.fixture
def shop(tmp_path):
    """`staged` reads the users and `report` reads that. `audit` reads what is exported."""
    project = DbtProject(tmp_path / "shop")
    project.add_dbt()
    crm = project.loader("target-crm")
    crm["config"]["default_target_schema"] = "crm"
    project.document["plugins"]["extractors"].append(project.extractor("tap-export"))
    project.document["plugins"]["loaders"].append(crm)
    users = source("users")
    staged = node("model", "staged", users)
    project.nodes = [users, staged, node("model", "report", staged)]
    project.write_manifest(*project.nodes)
    tasks = ["tap-shop target-files", "dbt-duckdb:run", "tap-export target-crm"]
    project.document["jobs"] = [{"name": "nightly", "tasks": tasks}]
    return project


def test_an_extractor_that_follows_dbt_in_a_job_is_downstream_of_it(shop):
    defs = shop.define()
    steps = [event.step_key for event in materialize(defs).get_step_success_events()]

    assert parents(defs, EXPORTED) == {"report"}
    assert parents(defs, "target-files/tap-shop/users") == set()
    assert steps == [
        "load_tap_shop_to_target_files",
        "dbt_duckdb_models",
        "load_tap_export_to_target_crm",
    ]


def test_it_stays_upstream_of_the_models_that_read_it(shop):
    exported = source("users", "crm")
    audit = node("model", "audit", exported, shop.nodes[-1])
    shop.write_manifest(*shop.nodes, exported, audit)
    again = ["dbt-duckdb:run", "tap-shop target-files"]
    shop.document["jobs"].append({"name": "reversed", "tasks": again})
    defs = shop.define()

    assert parents(defs, EXPORTED) == {"report"}
    assert parents(defs, "audit") == {EXPORTED, "report"}
    assert parents(defs, "target-files/tap-shop/users") == set()
    materialize(defs)


def test_the_order_holds_before_anything_is_prepared(shop):
    defs = build_meltano_definitions(shop.save().root)

    assert parents(defs, "target-crm/tap-export") == {"dbt-duckdb"}
    assert parents(defs, "dbt-duckdb") == {"target-files/tap-shop"}


def test_a_job_plans_the_models_of_its_dbt_command(shop, instance):
    defs = shop.define()
    result = run_job(defs, "nightly", instance)

    assert {"staged", "report", EXPORTED} < set(planned(instance, result.run_id))
    jobs = as_the_ui_has_them(defs)["report"].job_names
    assert jobs == ["__ASSET_JOB", "dbt_duckdb_build", "dbt_duckdb_run", "nightly"]


def test_a_click_on_a_check_never_falls_to_a_job_that_builds(shop):
    tested = node("test", "has_id", shop.nodes[1], attached_node=shop.nodes[1]["unique_id"])
    shop.write_manifest(*shop.nodes, tested)
    shop.document["plugins"]["transformers"][0]["commands"]["test"] = "test"
    shop.document["jobs"] = [{"name": "Audit", "tasks": ["tool:one dbt-duckdb:test"]}]
    first = min(shop.define().resolve_all_job_defs(), key=lambda job: job.name)

    assert first.name == "0_assets_of_Audit"
    assert first.asset_layer.asset_graph.asset_check_keys == {
        dg.AssetCheckKey(dg.AssetKey("staged"), "has_id")
    }


def test_a_job_still_runs_what_is_excluded_but_does_not_plan_it(shop, instance):
    defs = shop.define(exclude=["dbt-duckdb", "tap-export target-crm"])
    shop.calls()
    result = run_job(defs, "nightly", instance)

    assert shop.subcommands() == ["run"]
    assert len(shop.rows("users", "target-crm")) == 3
    assert {key.split("/")[0] for key in planned(instance, result.run_id)} == {"target-files"}
    assert {key.split("/")[0] for key in as_the_ui_has_them(defs)} == {"target-files"}
    with pytest.raises(dg.DagsterInvariantViolationError):
        defs.resolve_job_def("dbt_duckdb_run")
