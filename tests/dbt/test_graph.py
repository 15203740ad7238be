"""From manifests, written by hand, to the graph."""

import json

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest
from dagster_dbt import (
    DagsterDbtTranslator,
    DagsterDbtTranslatorSettings,
    dbt_assets,
    get_asset_key_for_model,
)

from meltano_dagster import MeltanoDbtTranslator, build_meltano_definitions
from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from tests.support.dagster import asset_keys, failure, job_names, materialize, materialized, run_job
from tests.support.dbt import DbtProject, asset, checked, node, parents, source

pytestmark = pytest.mark.slow

USERS = "target-files/tap-shop/users"


def keyed(*key):
    return {"meta": {"dagster": {"asset_key": list(key)}}}


@pytest.fixture
def shop(tmp_path):
    project = DbtProject(tmp_path / "shop")
    project.dbt = project.add_dbt()
    return project


def test_links_follow_a_mapping_that_renames_or_copies_a_stream(shop):
    shop.add_mappings(rename={"users": {"__alias__": "members"}, "big": {"__source__": "orders"}})
    shop.document["jobs"] = [{"name": "load", "tasks": ["tap-shop rename target-files"]}]
    sources = [source(name) for name in ("members", "users", "orders", "big")]
    shop.write_manifest(*sources, *(node("model", f"of_{s['name']}", s) for s in sources))
    defs = shop.define()

    assert parents(defs, "of_members") == {USERS}
    assert parents(defs, "of_users") == {"raw/users"}
    assert parents(defs, "of_orders") == parents(defs, "of_big") == {"target-files/tap-shop/orders"}


def test_a_source_in_the_wrong_schema_is_told_where_its_stream_lands(shop):
    users = source("users", schema="staging")
    shop.write_manifest(users, node("model", "people", users))

    why = asset(shop.define(), "staging/users").metadata["meltano/why_unlinked"]
    assert why.endswith("'tap-shop' loads one of its name as raw.users.")


def test_a_table_that_two_pairs_fill_depends_on_both_unless_the_user_chooses(shop):
    shop.document["plugins"]["extractors"].append(shop.extractor("tap-crm"))
    users, orders = source("users"), source("orders", **keyed("target-files", "tap-crm", "orders"))
    both = node("model", "both", users, orders, **keyed("my", "€ 1"))
    shop.write_manifest(users, orders, both, node("test", "has_ids", users))
    defs = shop.define()

    of_crm = {"target-files/tap-crm/users", "target-files/tap-crm/orders"}
    assert parents(defs, "my/€ 1") == {USERS, *of_crm}
    result = materialize(defs)
    assert list(materialized(result))[-1] == "my/€ 1"
    assert {f"{USERS}:has_ids", "target-files/tap-crm/users:has_ids"} < set(checked(result))


def test_the_users_own_asset_takes_the_place_of_an_unlinked_source(shop):
    weather = source("weather", description="From elsewhere.")
    shop.write_manifest(weather, node("model", "days", weather), node("test", "is_warm", weather))

    @dg.asset(key=["raw", "weather"])
    def download():
        assert shop.subcommands() == ["parse"]

    defs = dg.Definitions.merge(shop.define(), dg.Definitions(assets=[download]))
    result = materialize(defs, [["raw", "weather"], "days"])
    assert list(materialized(result)) == ["raw/weather", "days"]
    assert list(checked(result)) == ["raw/weather:is_warm"]


def test_models_keep_their_order_when_an_asset_of_the_users_lies_between_them(shop):
    countries, scores = node("seed", "countries"), source("scores")
    people = node("model", "people", countries, source("users"))
    shop.write_manifest(countries, scores, source("users"), people, node("model", "top", scores))

    @dg.asset(key=["raw", "scores"], deps=["people"])
    def score(): ...

    defs = dg.Definitions.merge(shop.define(), dg.Definitions(assets=[score]))
    job = defs.resolve_implicit_global_asset_job_def()
    steps = {
        key.path[-1]: job.asset_layer.get_op_output_handle(key).node_handle.name
        for key in job.asset_layer.executable_asset_keys
    }
    awaited = job.dependency_structure.all_upstream_outputs_from_node(steps["people"])

    assert steps["countries"] != steps["people"]
    assert steps["countries"] in {output.node_name for output in awaited}


def test_a_transformer_and_a_utility_may_have_one_name(shop):
    shop.add_dbt(kind="utilities")
    defs = build_meltano_definitions(shop.root)

    dg.Definitions.validate_loadable(defs)
    assert asset_keys(defs) == {"target-files/tap-shop", "dbt-duckdb"}


def test_two_dbt_projects_may_have_models_sources_and_tests_alike(shop):
    shop.add_dbt("dbt-finance", "finance")
    users = source("users")
    for folder in ("transform", "finance"):
        weather = source("weather", description=f"As {folder} sees it.")
        people = node("model", "people", users, weather)
        shop.write_manifest(users, weather, people, node("test", "has_ids", users), folder=folder)
    defs = shop.define()
    dg.Definitions.validate_loadable(defs)

    assert parents(defs, "people") == parents(defs, "dbt-finance/people") == {USERS, "raw/weather"}
    result = materialize(defs)
    assert {"people", "dbt-finance/people"} < set(materialized(result))
    assert {f"{USERS}:has_ids", f"{USERS}:has_ids_2"} < set(checked(result))
    assert list(materialized(run_job(defs, "dbt_finance_run"))) == ["dbt-finance/people"]


def test_sources_whose_keys_dagster_would_spell_alike_stay_apart(shop):
    sources = [source(name) for name in ("a-b", "a_b", "a b")]
    shop.write_manifest(*sources, node("model", "all", *sources))
    defs = shop.define()

    assert parents(defs, "all") == {"raw/a-b", "raw/a_b", "raw/a b"}
    materialize(defs, ["all"])


def test_names_that_one_project_repeats_get_keys_of_their_own(shop):
    table = source("rates")
    shop.write_manifest(
        node("model", "people", package="a_package"),
        node("model", "people"),
        node("seed", "rates", config={"schema": "raw"}),
        table,
        node("model", "prices", table),
    )
    defs = shop.define(prefix="eu")

    assert asset(defs, "eu/people").metadata["dagster_dbt/unique_id"] == "model.shop.people"
    assert {"eu/dbt-duckdb/people", "eu/raw/rates"} < asset_keys(defs)
    assert parents(defs, "eu/prices") == {"eu/sources/raw/rates"}


def test_a_model_that_is_gone_since_prepare_fails_only_a_step_that_picks_it(shop):
    shop.write_manifest(node("model", "kept"), node("model", "gone"))
    defs = shop.define()
    shop.write_manifest(node("model", "kept"), node("model", "new"))

    assert list(materialized(materialize(defs, ["kept", "gone"]))) == ["kept"]
    cause = failure(materialize(defs, ["gone"], ok=False))
    assert "dbt did not run model.shop.gone" in cause
    assert "meltano-dagster prepare" in cause
    shop.write_manifest(node("model", "new"))
    assert "dbt did not run" in failure(materialize(defs, ["kept", "gone"], ok=False))


def test_a_model_that_is_missed_by_its_name_fails_even_a_step_that_picks_them_all(shop):
    rates, seed = source("rates"), node("seed", "rates", schema="raw", alias="rates")
    shop.write_manifest(seed, rates, node("model", "prices", rates))
    defs = shop.define()  # These take two calls of dbt, each of which names its nodes.
    shop.write_manifest(node("model", "moved"))

    assert "dbt did not run model.shop.prices, seed.shop.rates" in failure(
        materialize(defs, ok=False)
    )


def test_plugins_on_one_dbt_project_share_its_assets(shop):
    other = shop.add_dbt("dbt-other")
    other["commands"] |= {"mine": "run -s people", "docs": "--debug docs serve", "new": "init"}
    shop.write_manifest(node("model", "people"), node("test", "has_ids", node("model", "people")))
    defs = shop.define()

    assert {key for key in asset_keys(defs) if not key.startswith("target")} == {"people"}
    commands = {name for name in job_names(defs) if name.startswith("dbt_other")}
    assert commands == {f"dbt_other_{c}" for c in ("build", "run", "clean", "deps", "mine")}
    result = run_job(defs, "dbt_other_mine")
    assert (list(materialized(result)), list(checked(result))) == (["people"], ["people:has_ids"])
    assert shop.calls()[-1] == "run -s people"


def test_a_python_asset_may_stand_between_two_models(shop):
    first, scores = node("model", "first"), source("scores")
    shop.write_manifest(first, scores, node("model", "last", scores, first))

    @dg.asset(key=["raw", "scores"], deps=["first"])
    def score():
        pass

    defs = dg.Definitions.merge(shop.define(), dg.Definitions(assets=[score]))
    result = materialize(defs, ["first", ["raw", "scores"], "last"])
    assert [event.step_key for event in result.get_step_success_events()][1] == "raw__scores"
    assert shop.subcommands() == ["parse", "build", "build"]


@pytest.mark.parametrize(
    ("dagster", "cause"),
    [
        ({"owners": ["nobody"]}, "Invalid owner 'nobody'"),
        ({"asset_key": USERS.split("/")}, "of another asset"),
        ("eager", "cannot be made assets"),
    ],
)
def test_what_dagster_refuses_in_dbt_hides_nothing_else(shop, dagster, cause):
    shop.write_manifest(node("model", "people", meta={"dagster": dagster}))
    with pytest.warns(MeltanoProjectWarning, match=cause):
        defs = shop.define()

    assert cause in asset(defs, "dbt-duckdb").description
    assert {USERS, "dbt-duckdb"} < set(materialized(materialize(defs)))


def test_a_project_that_has_never_parsed_is_one_asset_that_keeps_to_its_selection(shop):
    shop.dbt["annotations"] = {"dagster": {"select": "marts", "exclude": ["old", "tag:slow"]}}
    shop.save(jobs=[{"name": "all", "tasks": ["tap-shop target-files", "dbt-duckdb:build"]}])
    shop.cli("prepare", ok=False)
    defs = build_meltano_definitions(shop.root)

    assert "It could not be prepared" in asset(defs, "dbt-duckdb").description
    assert USERS in parents(defs, "dbt-duckdb")
    materialize(defs, ["dbt-duckdb"])
    assert shop.calls()[-1] == "build --select marts --exclude old tag:slow"


def test_a_source_comes_after_the_seed_of_another_dbt_project(shop):
    shop.add_dbt("dbt-finance", "finance")
    rates = source("rates")
    shop.write_manifest(rates, node("model", "prices", rates))
    shop.write_manifest(node("seed", "rates", schema="raw", alias="rates"), folder="finance")
    defs = shop.define()

    assert parents(defs, "prices") == {"rates"}
    assert list(materialized(materialize(defs, ["prices", "rates"]))) == ["rates", "prices"]
    assert "raw.rates" not in shop.cli("check", ok=None).stdout


class ByLayer(DagsterDbtTranslator):
    def get_asset_key(self, dbt_resource_props):
        return super().get_asset_key(dbt_resource_props).with_prefix("warehouse")

    def get_asset_spec(self, manifest, unique_id, project):
        spec = super().get_asset_spec(manifest, unique_id, project)
        if unique_id != "model.shop.people":
            return spec
        return spec.replace_attributes(group_name="staging").merge_attributes(deps=["consent"])


def test_a_translator_changes_the_models_and_the_annotations_fill_in_the_rest(shop):
    annotations = {"group": "marts", "pool": "warehouse", "op_tags": {"size": "large"}}
    annotations |= {"deps": ["exchange/rates"], "freshness": {"fail_after": "1d"}}
    shop.dbt["annotations"] = {"dagster": {**annotations, "tags": {"dagster/kind/sql": ""}}}
    users, weather = source("users"), source("weather")
    people = node("model", "people", users, weather)
    shop.write_manifest(
        *(users, weather, people, node("model", "vips", people), node("test", "has_ids", people))
    )
    settings = DagsterDbtTranslatorSettings(enable_code_references=True)
    defs = shop.define(dbt_translator=ByLayer(settings))

    read = {USERS, "warehouse/raw/weather", "consent", "exchange/rates"}
    assert parents(defs, "warehouse/people") == read
    assert parents(defs, "warehouse/vips") == {"warehouse/people"}
    assert asset(defs, "warehouse/people").group_name == "staging"
    vips = asset(defs, "warehouse/vips")
    assert (vips.group_name, vips.kinds) == ("marts", {"dbt", "duckdb", "sql"})
    assert vips.freshness_policy.fail_window.days == 1
    assert (vips.assets_def.op.pool, vips.assets_def.op.tags["size"]) == ("warehouse", "large")
    assert get_asset_key_for_model([vips.assets_def], "vips") == vips.key
    result = materialize(defs, [["warehouse", "people"], ["warehouse", "vips"]])
    assert list(materialized(result)) == ["warehouse/people", "warehouse/vips"]
    assert list(checked(result)) == ["warehouse/people:has_ids"]


WINDOWS = {"cadence": "daily", "start": "2024-01-01"}
FILTERED = "select 1 where day >= '{{ var(\"window_start\") }}'"


@pytest.mark.parametrize(
    ("materialized_as", "sql", "partitioned", "cause"),
    [
        ("incremental", "select 1", WINDOWS, "It would ignore the partition's window"),
        ("table", FILTERED, WINDOWS, "Each window would replace all the others"),
        ("incremental", FILTERED, True, "Nothing upstream is partitioned"),
        ("incremental", FILTERED, {**WINDOWS, "start": "soon"}, "'soon' is no date"),
        ("incremental", FILTERED, {"cadence": "daily"}, "is not understood"),
    ],
)
def test_a_model_that_cannot_take_a_window_is_not_partitioned(
    shop, materialized_as, sql, partitioned, cause
):
    config = {"materialized": materialized_as, "meta": {"dagster": {"partitioned": partitioned}}}
    shop.write_manifest(node("model", "days", config=config, raw_code=sql))
    with pytest.warns(MeltanoProjectWarning, match=cause):
        defs = shop.define()
    assert asset(defs, "days").partitions_def is None


def test_models_that_the_command_line_builds_are_up_to_date_unless_for_another_target(shop):
    users = source("users")
    people = node("model", "people", users, raw_code="select 1")
    shop.write_manifest(users, people, node("model", "vips", people, raw_code="select 2"))
    defs, instance = shop.define(), dg.DagsterInstance.ephemeral()
    [sensor], cursor = defs.sensors, None

    def stale_after(*words):
        nonlocal cursor
        shop.cli(*words)
        tick = sensor.evaluate_tick(dg.build_sensor_context(instance, cursor, definitions=defs))
        cursor = tick.cursor
        for event in tick.asset_events:
            instance.report_runless_asset_event(event)
        graph = defs.resolve_asset_graph()
        loader = LoadingContextForTest(instance)
        resolver = CachingStaleStatusResolver(instance, graph, loader)
        return {n for n in ("people", "vips") if resolver.get_stale_causes(dg.AssetKey(n))}

    materialize(defs, instance=instance)
    shop.source(users=4, orders=5)
    assert "people" in stale_after("run", "tap-shop", "target-files")
    assert "people" in stale_after("invoke", "dbt-duckdb", "build", "--target", "prod")
    assert stale_after("invoke", "dbt-duckdb", "build", "--target", "local") == set()
    shop.source(users=5, orders=5)
    assert stale_after("run", "tap-shop", "target-files", "dbt-duckdb:build") == set()


def test_the_users_own_dbt_project_need_not_be_a_plugin(shop):
    shop.document["plugins"]["extractors"].append(shop.extractor("tap-crm"))
    users, twin = source("users"), source("users", "RAW")
    shop.write_manifest(users, twin, node("model", "people", users, twin))
    del shop.document["plugins"]["transformers"]
    ours = shop.define()

    class Own(MeltanoDbtTranslator):
        def get_asset_key(self, dbt_resource_props):
            return super().get_asset_key(dbt_resource_props).with_prefix("own")

    manifest = json.loads((shop.root / "transform/models/manifest.yml").read_text())

    @dbt_assets(manifest=manifest, dagster_dbt_translator=Own(shop.root))
    def models(): ...

    defs = dg.Definitions.merge(ours, dg.Definitions(assets=[models]))
    assert parents(defs, "own/people") == {USERS, "target-files/tap-crm/users"}
