"""One awkward dbt project on DuckDB, parsed once. Each call of dbt takes seconds."""

import importlib.util
import json
import shutil

import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import asset_keys, failure, materialize, materialized, run_job
from tests.support.dbt import STREAM, DbtProject, asset, checked, parents

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real-dbt")]

SECRET = "hunter2-of-dbt"
ODD_STREAMS = ["order items", "price$list", "in/out", "café"]
PROPERTIES = """\
sources:
- name: shop
  schema: raw
  quoting: {identifier: true}
  tables:
  - name: users
    columns: [{name: id, data_tests: [unique]}]
  - name: orders  # No model reads it.
    columns:
    - name: id
      data_tests:
      - relationships: {name: has_user, arguments: {to: "source('shop', 'users')", field: id}}
  - name: items
    identifier: order items
    columns: [{name: id, data_tests: [not_null]}]
  - {name: prices, identifier: price$list}
  - {name: moves, identifier: in/out}
  - {name: café}
  - {name: weather, description: From elsewhere.}
models:
- name: people
  description: Those who buy.
  columns:
  - {name: id, description: Their key., data_tests: [{not_null: {name: has_ids}}, unique]}
- name: spaced
  columns: [{name: id, data_tests: [{not_null: {name: has_ids}}, unique]}]
- name: visits
  columns:
  - name: id
    data_tests: [{relationships: {name: is_known, arguments: {to: ref('people'), field: id}}}]
- name: twins
  columns:
  - {name: id, data_tests: [unique]}
  - {name: nickname, data_tests: [{not_null: {config: {severity: warn}}}]}
- name: inlined
  columns: [{name: id, data_tests: [unique]}]
- name: tariff
  latest_version: 2
  versions: [{v: 1}, {v: 2}]
unit_tests:
- name: people_are_kept
  model: people
  given: [{input: "source('shop', 'users')", rows: [{id: 1}]}]
  expect: {rows: [{id: 1}]}
"""
MODELS = {
    "people": "select id from {{ source('shop', 'users') }}",
    "people/vips": "select id from {{ ref('inlined') }}",
    "inlined": "{{ config(materialized='ephemeral') }} select id from {{ ref('people') }}",
    "old, [odd] folder/spaced": "select 1 as id",
    "visits": "select 1 as id",
    "tariff_v1": "select 1 as id",
    "tariff_v2": "select 2 as id",
    "twins": "select 1 as id, null as nickname union all select 1, 'b'",
    "after_twins": "select id from {{ ref('twins') }}",
    "broken": """
        {% do log('It is ' ~ env_var('DBT_DUCKDB_PASSWORD'), info=true) %}
        {{ config(materialized='table') }}
        select cast('{{ env_var("DBT_DUCKDB_PASSWORD") }}' as integer) as id""",
    "odd": " union all ".join(
        f"select id from {{{{ source('shop', '{name}') }}}}"
        for name in ("items", "prices", "moves", "café", "weather")
    ),
}
SNAPSHOT = """\
{% snapshot history %}
{{ config(unique_key='id', strategy='check', check_cols='all') }}
select id from {{ ref('people') }}
{% endsnapshot %}
"""
SELECTORS = "selectors: [{name: few, default: true, definition: 'fqn:tariff'}]"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, real_dbt):
    project = DbtProject(tmp_path_factory.mktemp("awkward"), real_dbt)
    project.source(dict.fromkeys(["users", "orders", *ODD_STREAMS], 2))
    dbt = project.add_dbt()
    dbt["commands"]["my_models"] = "--quiet build --select people,file:people.sql twins"
    dbt["settings"] += [{"name": name, "sensitive": True} for name in ("password", "token")]
    # The token is also the name of a model.
    project.write(".env", f"DBT_DUCKDB_PASSWORD={SECRET}\nDBT_DUCKDB_TOKEN=twins\n")
    project.save(jobs=[{"name": "all", "tasks": ["tap-shop target-files", "dbt-duckdb:my_models"]}])
    for name, sql in MODELS.items():
        project.write(f"transform/models/{name}.sql", sql)
    project.write("transform/models/properties.yml", PROPERTIES)
    project.write("transform/snapshots/history.sql", SNAPSHOT)
    project.write("transform/seeds/colours.csv", "name\nred\n")
    project.write("transform/selectors.yml", SELECTORS)
    project.query("create schema raw")
    for table in ["users", "orders", "weather", *ODD_STREAMS]:
        project.query(f'create table raw."{table}" as select * from (values (1), (2)) rows(id)')
    project.cli("prepare")
    return project


@pytest.fixture
def shop(prepared, tmp_path, real_dbt):
    """A copy, which is prepared wherever it lies."""
    project = DbtProject(tmp_path / "copy", real_dbt)
    shutil.copytree(prepared.root, project.root, dirs_exist_ok=True)
    project.calls()
    return project


def built(project):
    rows = project.query("select table_name from duckdb_columns() where schema_name = 'main'")
    internal = project.query("select view_name from duckdb_views() where internal")
    return {name for (name,) in set(rows) - set(internal)}


def test_models_are_described_assets_downstream_of_their_streams(prepared):
    defs = build_meltano_definitions(prepared.root)
    dg.Definitions.validate_loadable(defs)

    assert importlib.util.find_spec("dbt") is None, "the product must not need dbt-core"
    assert parents(defs, "people") == {"target-files/tap-shop/users"}
    assert parents(defs, "vips") == parents(defs, "history") == {"people"}
    streams = {f"target-files/tap-shop/{name}" for name in ODD_STREAMS}
    assert parents(defs, "odd") == {*streams, "shop/weather"}
    assert "inlined" not in asset_keys(defs)
    people = asset(defs, "people")
    assert "Those who buy." in people.description
    assert MODELS["people"] in people.description
    assert people.metadata["dagster/column_schema"].columns[0].description == "Their key."
    [reference] = people.metadata["dagster/code_references"].code_references
    assert reference.file_path == str(prepared.root / "transform/models/people.sql")
    weather = asset(defs, "shop/weather")
    assert not weather.is_executable
    assert "No pair" in weather.metadata["meltano/why_unlinked"]


def test_everything_is_reported_in_spite_of_failures_and_no_secret(shop, capfd):
    defs = build_meltano_definitions(shop.root)
    result = materialize(defs, ok=False)

    models = {key for key in materialized(result) if "/" not in key}
    assert models == built(shop)
    assert models == {
        *("people", "vips", "spaced", "tariff_v1", "tariff_v2", "twins", "odd"),
        *("history", "colours", "visits"),
    }
    checks = {name: c for name, c in checked(result).items() if "columns_unchanged" not in name}
    assert {name: check.passed for name, check in checks.items()} == {
        "people:has_ids": True,
        "people:unique_people_id": True,
        "visits:is_known": True,
        "spaced:has_ids": True,
        "spaced:unique_spaced_id": True,
        "twins:unique_twins_id": False,
        "twins:not_null_twins_nickname": False,
        "target-files/tap-shop/users:source_unique_shop_users_id": True,
        "target-files/tap-shop/orders:has_user": True,
        "target-files/tap-shop/order items:source_not_null_shop_items_id": True,
    }
    failed, warned = checks["twins:unique_twins_id"], checks["twins:not_null_twins_nickname"]
    assert failed.description == "Got 1 result, configured to fail if != 0"
    assert warned.description == "Got 1 result, configured to warn if != 0"
    assert (failed.severity.value, warned.severity.value) == ("ERROR", "WARN")
    [seen] = [
        e.event_specific_data.asset_observation for e in result.get_asset_observation_events()
    ]
    assert seen.asset_key == dg.AssetKey("broken")
    assert "Could not convert string" in seen.description
    assert "Could not convert string" in failure(result)

    printed = capfd.readouterr().err
    assert "It is " in printed
    logs = "".join(path.read_text() for path in shop.root.glob(".meltano/logs/**/*.log"))
    assert SECRET not in printed + logs + "".join(map(dg.serialize_value, result.all_events))


def test_a_selection_builds_just_that(shop):
    models = {"people", "spaced", "tariff_v1", "visits"}
    checks = [
        dg.AssetCheckKey(dg.AssetKey("people"), "unique_people_id"),
        dg.AssetCheckKey(dg.AssetKey("visits"), "is_known"),
        dg.AssetCheckKey(dg.AssetKey("spaced"), "has_ids"),  # `people` has a test of this name.
        dg.AssetCheckKey(dg.AssetKey([*STREAM, "order items"]), "source_not_null_shop_items_id"),
    ]
    defs = build_meltano_definitions(shop.root)
    result = materialize(defs, sorted(models), checks=checks)

    assert set(materialized(result)) == built(shop) == models
    assert {check.asset_check_key for check in checked(result).values()} == set(checks)
    # The results are also where dbt would have left them.
    results = json.loads((shop.root / "transform/target/run_results.json").read_text())["results"]
    assert "unit_test.shop.people.people_are_kept" in {each["unique_id"] for each in results}


def test_a_stream_is_loaded_before_its_source_test_runs_alone(shop):
    shop.query("insert into raw.orders values (7)")
    result = materialize(build_meltano_definitions(shop.root), [[*STREAM, "orders"]], ok=False)

    assert not checked(result)["target-files/tap-shop/orders:has_user"].passed
    assert set(materialized(result)) == {"target-files/tap-shop/orders"}
    assert built(shop) == set()
    steps = [e.step_key for e in result.all_events if e.event_type_value == "STEP_START"]
    assert steps == ["load_tap_shop_to_target_files", "dbt_duckdb_models"]


def test_a_job_reports_to_the_same_assets_even_if_dbt_is_quiet_and_has_a_new_model(shop):
    shop.write("transform/models/twins/newcomer.sql", "select 1 as id")
    result = run_job(build_meltano_definitions(shop.root), "all", ok=False)

    assert built(shop) == {"people", "twins", "newcomer"}
    assert {key for key in materialized(result) if "/" not in key} == {"people", "twins"}
    assert checked(result)["people:has_ids"].passed
    assert "configured to fail" in checked(result)["twins:unique_twins_id"].description


def test_a_project_that_does_not_parse_shows_why_and_leaves_the_pairs_usable(shop):
    shop.write("transform/models/people.sql", "select * from {{ ref('nobody') }}")
    assert "named 'nobody' which was not found" in shop.cli("prepare", ok=False).stderr

    defs = build_meltano_definitions(shop.root)
    assert "named 'nobody' which was not found" in asset(defs, "dbt-duckdb").description
    assert "target-files/tap-shop/users" in parents(defs, "dbt-duckdb")
    materialize(defs, [[*STREAM, "users"]])
    assert len(shop.rows("users")) == 2
