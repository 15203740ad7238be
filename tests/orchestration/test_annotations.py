"""What the annotations do to assets and steps."""

import datetime as dt

import dagster as dg
import pytest

from meltano_dagster import DagsterMeltanoTranslator
from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from tests.support.dagster import Automation, failure, materialize, planned, rows, run_job
from tests.support.dbt import DbtProject, node, parents, source

PAIR = "target-files/tap-shop"
K8S = {"pod_spec_config": {"node_selector": {"disk": "ssd"}}}
WINDOWS = {"cadence": "daily", "start": "2024-03-01", "start_setting": "a", "end_setting": "b"}


def key(stream):
    return dg.AssetKey([*PAIR.split("/"), stream])


def annotate(plugin, **annotations):
    plugin["annotations"] = {"dagster": annotations}


def specs(defs):
    return {spec.key.path[-1]: spec for spec in defs.resolve_all_asset_specs()}


@pytest.mark.filterwarnings("error::UserWarning")
def test_pool_and_op_tags_hold_however_a_plugin_is_launched(project, define):
    annotate(
        project.tap,
        pool="shop-api",
        op_tags={"dagster-k8s/config": K8S, "size": "large"},
        tags={"dagster-celery/queue": "heavy"},
        backfill=WINDOWS,
        verify={"cron": "@daily"},
        shards=2,
    )
    annotate(project.target, op_tags={"size": "small", "disk": "ssd"})
    annotate(project.document["plugins"]["utilities"][0], pool="tools")
    pair = {"extractor": "tap-shop", "loader": "target-files", "transform": "skip"}
    project.document["jobs"] = [{"name": "nightly", "tasks": ["tap-shop target-files tool:one"]}]
    project.document["schedules"] = [{"name": "hourly", "interval": "@hourly", **pair}]
    jobs = define().resolve_all_job_defs()
    ops = {(job.name, each.name): each.definition for job in jobs for each in job.nodes}

    assert ops.pop(("nightly", "tool_one")).pool == "tools"
    assert {job for job, _ in ops} == {
        *("__ASSET_JOB", "nightly", "hourly_job"),
        *(f"tap_shop_to_target_files{ending}" for ending in ("", "_backfill", "_verify")),
    }
    [nightly] = [job for job in jobs if job.name == "nightly"]
    assert nightly.tags == {"dagster-celery/queue": "heavy"}
    for op in ops.values():
        assert op.pool == "shop-api"
        assert op.tags == {
            "dagster-k8s/config": '{"pod_spec_config": {"node_selector": {"disk": "ssd"}}}',
            "dagster-celery/queue": "heavy",
            "size": "large",
            "disk": "ssd",
        }


def test_a_loaders_pool_holds_unless_the_extractor_has_another(project, define):
    annotate(project.target, pool="warehouse")
    assert [each.op.pool for each in define(prepare=False).assets] == ["warehouse"]

    annotate(project.tap, pool="api")
    with pytest.warns(MeltanoProjectWarning, match="runs in 'api', and not in 'warehouse'"):
        assert [each.op.pool for each in define(prepare=False).assets] == ["api"]


@pytest.mark.filterwarnings("error")
def test_globs_give_some_streams_their_own_attributes(project, define):
    project.source({"users": 1, "orders": 1, "order_items": 1, "a[1]": 1})
    streams = {
        "order*": {"group": "sales", "tags": {"tier": "gold"}, "freshness": {"fail_after": "90m"}},
        "order_items": {"group": "lines", "automation": "eager", "owners": ["team:sales"]},
        "a[1]": {"group": "odd"},
    }
    freshness = {"warn_after": "2h", "fail_after": "1d12h"}
    annotate(project.tap, tags={"source": "shop"}, freshness=freshness, streams=streams)
    found = specs(define())

    assert {name: spec.group_name for name, spec in found.items()} == {
        "users": "tap_shop",
        "orders": "sales",
        "order_items": "lines",
        "a[1]": "odd",
    }
    assert {"source": "shop", "tier": "gold"}.items() <= found["order_items"].tags.items()
    assert found["order_items"].automation_condition == dg.AutomationCondition.eager()
    assert found["orders"].automation_condition is None
    hours = dt.timedelta(hours=1)
    assert found["users"].freshness_policy == dg.FreshnessPolicy.time_window(36 * hours, 2 * hours)
    assert found["orders"].freshness_policy == dg.FreshnessPolicy.time_window(1.5 * hours)


def test_a_glob_that_matches_nothing_is_reported(project, define):
    annotate(project.tap, streams={"user": {"group": "people"}})
    with pytest.warns(MeltanoProjectWarning, match="(?s)matches no selected.*Did you mean 'users'"):
        define()


def test_deps_put_streams_after_other_assets_and_after_each_other(project, define):
    @dg.asset(key=["exports", "users"])
    def export() -> None:
        project.source(users=1, orders=2)

    own = {"users": {"deps": f"{PAIR}/orders"}}
    annotate(project.tap, deps=[["exports", "users"], f"{PAIR}/orders"], streams=own)
    defs = dg.Definitions.merge(define(), dg.Definitions(assets=[export]))

    assert parents(defs, f"{PAIR}/orders") == {"exports/users"}
    assert parents(defs, f"{PAIR}/users") == {f"{PAIR}/orders"}
    assert rows(materialize(defs)) == {"users": 1, "orders": 2}


def test_a_partitioned_backfill_partitions_the_assets_which_a_job_does_not_mark(
    project, define, instance
):
    annotate(project.tap, backfill={**WINDOWS, "partitioned": True})
    project.document["jobs"] = [{"name": "nightly", "tasks": ["tap-shop target-files"]}]
    defs = define()
    [streams] = defs.assets

    assert streams.partitions_def.get_first_partition_key() == "2024-03-01"
    assert streams.backfill_policy == dg.BackfillPolicy.single_run()
    assert planned(instance, run_job(defs, "nightly", instance).run_id) == []
    assert instance.get_materialized_partitions(key("users")) == set()
    run_job(defs, "tap_shop_to_target_files", instance, partition_key="2024-03-02")
    run_job(defs, "tap_shop_to_target_files_backfill", instance, partition_key="2024-03-04")
    assert instance.get_materialized_partitions(key("users")) == {"2024-03-02", "2024-03-04"}
    assert project.tap_calls()[-1]["config"]["b"] == "2024-03-05T00:00:00Z"


class Partitioning(DagsterMeltanoTranslator):
    def __init__(self, **by_stream):
        self.by_stream = by_stream

    def get_asset_spec(self, data):
        partitions = self.by_stream.get(data.stream.id)
        return super().get_asset_spec(data).replace_attributes(partitions_def=partitions)


def test_a_translators_partitions_are_refused_if_the_tap_cannot_be_told(project, define, instance):
    daily, weekly = (
        dg.DailyPartitionsDefinition("2024-03-01"),
        dg.WeeklyPartitionsDefinition("2024-03-01"),
    )
    with pytest.warns(MeltanoProjectWarning, match="in a `backfill` annotation"):
        defs = define(translator=Partitioning(users=daily, orders=daily))
    result = run_job(defs, "tap_shop_to_target_files", instance, False, partition_key="2024-03-02")

    assert "`backfill`" in failure(result)
    assert project.tap_calls() == []
    with pytest.raises(dg.DagsterInvalidDefinitionError, match="differently"):
        define(prepare=False, translator=Partitioning(users=daily, orders=weekly))


@pytest.fixture
def shop(tmp_path):
    """The model `staged` reads the users, and `report` reads that."""
    project = DbtProject(tmp_path / "shop")
    project.dbt = project.add_dbt()
    users = source("users")
    staged = node("model", "staged", users)
    project.write_manifest(users, staged, node("model", "report", staged))
    return project


def test_on_new_rows_builds_a_model_only_after_a_load_that_sent_some(shop, instance):
    annotate(shop.dbt, automation="on_new_rows")
    shop.document["jobs"] = [{"name": "load", "tasks": ["tap-shop target-files"]}]
    defs = shop.define()
    requested = Automation(defs, instance)

    assert requested() == set()
    run_job(defs, "load", instance)
    assert requested() == {"staged", "report"}
    materialize(defs, ["staged", "report"], instance)
    assert requested() == set()
    materialize(defs, [key("users")], instance)
    assert requested() == set()
    run_job(defs, "load", instance)
    assert requested() == set()
    shop.source(users=3, orders=6)
    run_job(defs, "load", instance)
    assert requested() == set()
    shop.source(users=4, orders=6)
    run_job(defs, "load", instance)
    assert requested() == {"staged", "report"}


def test_a_dependency_that_makes_a_cycle_is_reported_and_left_out(shop):
    annotate(shop.tap, deps=["report", "rates"])
    with pytest.warns(MeltanoProjectWarning, match="cannot depend on report"):
        defs = shop.define()

    dg.Definitions.validate_loadable(defs)
    assert parents(defs, f"{PAIR}/users") == {"rates"}
