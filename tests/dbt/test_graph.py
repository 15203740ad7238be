"""From manifests, written by hand, to the graph."""

import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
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


def test_an_ambiguous_source_is_linked_to_neither_until_the_user_chooses(shop):
    shop.document["plugins"]["extractors"].append(shop.extractor("tap-crm"))
    users, orders = source("users"), source("orders", **keyed("target-files", "tap-crm", "orders"))
    shop.write_manifest(users, orders, node("model", "both", users, orders, **keyed("my", "€ 1")))
    warnings = shop.save().cli("prepare").stderr
    defs = build_meltano_definitions(shop.root)

    assert "source.shop.raw.users" in warnings
    assert "source.shop.raw.orders" not in warnings
    assert parents(defs, "my/€ 1") == {"raw/users", "target-files/tap-crm/orders"}
    why = asset(defs, "raw/users").metadata["meltano/why_unlinked"]
    assert USERS in why
    assert "target-files/tap-crm/users" in why
    assert "my/€ 1" in materialized(materialize(defs, [["my", "€ 1"]]))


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
