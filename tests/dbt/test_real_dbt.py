"""One awkward dbt project on DuckDB, parsed once. Each call of dbt takes seconds."""

import importlib.util
import json
import os
import shutil
import subprocess

import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import asset_keys, failure, materialize, materialized, run_job
from tests.support.dbt import STREAM, DbtProject, asset, checked, parents
from tests.support.environment import CLI, REPOSITORY, program

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real-dbt")]

SECRET, DBT_SECRET = "hunter2-of-dbt", "sesame-of-dbt"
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
  data_tests: [{holds: {arguments: {rule: id > 0}}}, {holds: {arguments: {rule: id >= 0}}}]
  columns:
  - name: id
    data_tests:
    - relationships: {name: is_known, arguments: {to: ref('people'), field: id}}
    - relationships: {name: is_off, arguments: {to: ref('disabled'), field: id}}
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
    "visits": "select {{ function('same') }}(1) as id",
    "disabled": "{{ config(enabled=false) }} select 1 as id",
    "tariff_v1": "select 1 as id",
    "tariff_v2": "select 2 as id",
    "twins": "select 1 as id, null as nickname union all select 1, 'b'",
    "after_twins": "select id from {{ ref('twins') }}",
    "broken": """
        {% do log('It is ' ~ env_var('DBT_DUCKDB_PASSWORD'), info=true) %}
        {{ config(materialized='table', post_hook='use ' ~ env_var('DBT_DUCKDB_PASSWORD')) }}
        select cast('{{ env_var("DBT_DUCKDB_PASSWORD") }}' as integer) as id""",
    "crashed": "{{ config(materialized='crashing') }} select 1",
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
MACROS = """\
{% test holds(model, rule) %}select * from {{ model }} where not {{ rule }}{% endtest %}
{% materialization crashing, default %}{{ {}.pop('sesame-of-dbt') }}{% endmaterialization %}
{% macro duckdb__scalar_function_sql(target_relation) %}
create or replace macro {{ target_relation.render() }}(x) as {{ model.compiled_code }}
{% endmacro %}
"""
FUNCTIONS = "functions: [{name: same, returns: {data_type: int}}]"
IN_MEMORY = "shop: {target: a, outputs: {a: {type: duckdb, path: ':memory:'}}}"
KEYED = """\
sources:
- name: raw
  tables:
  - name: users
  - name: orders
    config: {meta: {dagster: {asset_key: [target-files, tap-crm, orders]}}}
models:
- name: both
  config: {meta: {dagster: {asset_key: [my, both]}}}
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, real_dbt):
    project = DbtProject(tmp_path_factory.mktemp("awkward"), real_dbt)
    project.source(dict.fromkeys(["users", "orders", *ODD_STREAMS], 2))
    dbt = project.add_dbt()
    dbt["commands"]["my_models"] = (
        "--quiet --log-level debug build --target-path own --select people,file:people.sql twins"
    )
    dbt["commands"]["retry"] = "--quiet retry --target-path own"
    dbt["settings"] += [{"name": name, "sensitive": True} for name in ("password", "token")]
    # The token is also the name of a model.
    secrets = {"DUCKDB_PASSWORD": SECRET, "DUCKDB_TOKEN": "twins", "ENV_SECRET_WORD": DBT_SECRET}
    project.write(".env", "".join(f"DBT_{name}={value}\n" for name, value in secrets.items()))
    project.save(jobs=[{"name": "all", "tasks": ["tap-shop target-files", "dbt-duckdb:my_models"]}])
    for name, sql in MODELS.items():
        project.write(f"transform/models/{name}.sql", sql)
    project.write("transform/models/properties.yml", PROPERTIES)
    project.write("transform/snapshots/history.sql", SNAPSHOT)
    project.write("transform/seeds/colours.csv", "name\nred\n")
    project.write("transform/macros/all.sql", MACROS)
    project.write("transform/functions/same.sql", "x")
    project.write("transform/functions/properties.yml", FUNCTIONS)
    project.query("create schema raw")
    for table in ["users", "orders", "weather", *ODD_STREAMS]:
        project.query(f'create table raw."{table}" as select * from (values (1), (2)) rows(id)')
    project.cli("prepare", env={"DBT_ENGINE_TARGET_PATH": "elsewhere", "DBT_WRITE_JSON": "false"})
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


def test_the_manifest_that_is_kept_holds_no_secret(prepared):
    [manifest] = prepared.root.glob(".meltano/**/manifest.json")
    assert "use *****" in manifest.read_text()
    assert prepared.files_with(SECRET) == {".env"}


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
        "visits:holds_visits_id_0": True,
        "visits:holds_visits_id_0_2": True,
        "spaced:has_ids": True,
        "spaced:unique_spaced_id": True,
        "twins:unique_twins_id": False,
        "twins:not_null_twins_nickname": False,
        "target-files/tap-shop/users:source_unique_shop_users_id": True,
        "target-files/tap-shop/orders:has_user": True,
        "target-files/tap-shop/order items:source_not_null_shop_items_id": True,
    }
    failed, warned = checks["twins:unique_twins_id"], checks["twins:not_null_twins_nickname"]
    assert failed.description == (
        "`*****.id` has 1 value in more than one row. Got 1 result, configured to fail if != 0. "
        "The test is in models/properties.yml."
    )
    assert warned.description.startswith("`*****.nickname` is null in 1 row. Got 1 result")
    assert "having count(*) > 1" in failed.metadata["meltano/failing_rows"].value
    assert "has 1 value in more than one row" in failure(result)
    assert (failed.severity.value, warned.severity.value) == ("ERROR", "WARN")
    seen = [e.event_specific_data.asset_observation for e in result.get_asset_observation_events()]
    causes = {each.asset_key.to_user_string(): each.description for each in seen}
    assert set(causes) == {"broken", "crashed"}
    assert "Could not convert string" in causes["broken"]
    assert causes["crashed"] == "'*****'"
    assert "Could not convert string" in failure(result)

    printed = capfd.readouterr().err
    assert "It is " in printed
    logs = "".join(path.read_text() for path in shop.root.glob(".meltano/logs/**/*.log"))
    shown = printed + logs + "".join(map(dg.serialize_value, result.all_events))
    assert SECRET not in shown
    assert DBT_SECRET not in shown
    assert shop.files_with(SECRET) == {".env"}


def test_a_selection_builds_just_that(shop):
    models = {"people", "spaced", "tariff_v1", "visits"}
    checks = [
        dg.AssetCheckKey(dg.AssetKey("people"), "unique_people_id"),
        dg.AssetCheckKey(dg.AssetKey("visits"), "is_known"),
        dg.AssetCheckKey(dg.AssetKey("visits"), "holds_visits_id_0"),
        dg.AssetCheckKey(dg.AssetKey("spaced"), "has_ids"),  # `people` has a test of this name.
        dg.AssetCheckKey(dg.AssetKey([*STREAM, "order items"]), "source_not_null_shop_items_id"),
    ]
    defs = build_meltano_definitions(shop.root)
    result = materialize(defs, sorted(models), checks=checks)

    assert set(materialized(result)) == built(shop) == models
    inseparable = dg.AssetCheckKey(dg.AssetKey("visits"), "holds_visits_id_0_2")
    assert {check.asset_check_key for check in checked(result).values()} == {*checks, inseparable}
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
    defs = build_meltano_definitions(shop.root)
    result = run_job(defs, "all", ok=False)

    assert built(shop) == {"people", "twins", "newcomer"}
    assert {key for key in materialized(result) if "/" not in key} == {"people", "twins"}
    assert checked(result)["people:has_ids"].passed
    assert "configured to fail" in checked(result)["twins:unique_twins_id"].description

    retried = checked(run_job(defs, "dbt_duckdb_retry", ok=False))
    assert set(retried) == {"twins:unique_twins_id", "visits:is_known"}  # No `visits` is built.


@pytest.mark.long
def test_plugins_projects_and_packages_keep_apart_even_when_moved(tmp_path, real_dbt):
    shop = DbtProject(tmp_path / "before", real_dbt)
    shop.document["plugins"]["extractors"].append(shop.extractor("tap-crm"))
    shop.add_dbt()
    shop.add_dbt("dbt-finance", "finance")
    for folder in ("transform", "finance"):
        # With a profile that does not move, dbt would trust its cache, and the seed's path in it.
        shop.write(f"{folder}/profiles.yml", IN_MEMORY)
        shop.write(f"{folder}/models/people.sql", "select 1 as id")
    shop.write("finance/dbt_project.yml", "name: shop\nprofile: shop\n")
    shop.write("finance/seeds/rates.csv", "rate\n1\n")
    shop.write("finance/models/sources.yml", KEYED)
    sources = "{{ source('raw', 'users') }} {{ source('raw', 'orders') }}"
    shop.write("finance/models/both.sql", f"select 1 as id -- {sources}")
    shop.write("finance/dbt_packages/other/dbt_project.yml", "name: other\n")
    for name in ("shop/people", "tariff_v1"):
        sql = f"{{{{ config(alias='other_{name[-2:]}') }}}} select 1 as id"
        shop.write(f"finance/dbt_packages/other/models/{name}.sql", sql)
    shop.write("finance/models/tariff_v1.sql", "select 1 as id")
    for folder in ("finance", "finance/dbt_packages/other"):
        shop.write(f"{folder}/models/tariff.yml", "models: [{name: tariff, versions: [{v: 1}]}]")
    shop.cli("prepare")
    defs = build_meltano_definitions(shop.root.rename(tmp_path / "after"))

    streams = ("tap-shop/users", "tap-crm/users", "tap-crm/orders")
    assert parents(defs, "my/both") == {f"target-files/{stream}" for stream in streams}
    chosen = {"my/both", "dbt-finance/people", "rates", "tariff_v1"}
    assert set(materialized(materialize(defs, [key.split("/") for key in chosen]))) == chosen


def test_a_read_only_project_needs_only_a_system_directory(tmp_path, real_dbt):
    shop = DbtProject(tmp_path / "shop", real_dbt)
    shop.document["env"]["CALLS"] = str(tmp_path / "calls.txt")
    target = "$MELTANO_PROJECT_ROOT/.meltano/transformers/dbt/target"  # As on the Hub.
    shop.add_dbt(env={"DBT_TARGET_PATH": target})
    shop.write("transform/profiles.yml", IN_MEMORY)
    shop.write("transform/models/people.sql", "select 1 as id")
    # Root writes anywhere until it gives up that right.
    as_user = [program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    words = ["elt", "tap-shop", "target-files", "--transform", "only"]
    env = {**os.environ, "MELTANO_SYS_DIR_ROOT": str(tmp_path / "system")}
    subprocess.run(["chmod", "-R", "a-w", shop.root], check=True)
    try:
        subprocess.run([*as_user, CLI, *words], cwd=shop.root, env=env, check=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", shop.root], check=True)

    written = tmp_path / "system/transformers/dbt-duckdb"
    assert "model.shop.people" in (written / "target/run_results.json").read_text()
    assert (written / "log/dbt.log").exists()


@pytest.mark.long
def test_a_broken_edit_keeps_the_graph_and_its_run_is_re_executed_once_mended(shop, tmp_path):
    shop.write("transform/models/people.sql", "select * from {{ ref('nobody') }}")
    assert "named 'nobody' which was not found" in shop.cli("prepare", ok=False).stderr

    defs = build_meltano_definitions(shop.root)
    assert "named 'nobody' which was not found" in asset(defs, "vips").description
    assert parents(defs, "people") == {"target-files/tap-shop/users"}
    job = dg.build_reconstructable_job(
        "tests.support.dbt", "job_of", (str(shop.root), "people", "vips"), None, str(REPOSITORY)
    )
    with dg.instance_for_test(temp_dir=str(tmp_path)) as instance:
        with dg.execute_job(job, instance) as broken:
            assert "named 'nobody' which was not found" in failure(broken)

        shop.write("transform/models/people.sql", MODELS["people"])
        shop.cli("prepare")
        again = dg.ReexecutionOptions.from_failure(broken.run_id, instance)
        with dg.execute_job(job, instance, reexecution_options=again) as mended:
            assert mended.success
            assert set(materialized(mended)) == {"people", "vips"}
    assert "nobody" not in asset(build_meltano_definitions(shop.root), "vips").description
