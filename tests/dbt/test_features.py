"""Selections, freshness, metadata, partitions and outside builds, in one project on real dbt."""

import copy
import json
import shutil

import dagster as dg
import pytest
import yaml
from dagster_dbt import DagsterDbtTranslator, dbt_assets

from meltano_dagster import MeltanoDbtTranslator, build_meltano_definitions
from tests.docs.pages import blocks
from tests.support.dagster import (
    Ticks,
    asset_keys,
    failure,
    materialize,
    materialized,
    run_job,
)
from tests.support.dbt import DbtProject, asset, checked, parents

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real-dbt")]

SECRET = "hunter2/of+dbt"
USERS, ORDERS = "target-files/tap-shop/users", "target-files/tap-shop/orders"
LINEAGE_TABLE = "meltano/column_lineage"
VISITS = "target-files/tap-web/visits"
PROPERTIES = """\
sources:
- name: raw
  config:
    loaded_at_field: seen
    freshness: {warn_after: {count: 1, period: hour}, error_after: {count: 2, period: day}}
  tables:
  - name: users
    columns: [{name: id, data_tests: [unique]}]
  - name: orders
  - name: visits
    config: {event_time: seen, freshness: {warn_after: {count: 1, period: hour}, error_after: null}}
  - name: gone
- name: reference
  schema: main
  tables: [{name: rates}, {name: history}]
- name: web
  schema: raw
  tables: [{name: visits}]
models:
- name: people
  columns:
  - {name: name, description: As we greet them., data_tests: [not_null]}
  - {name: id, data_tests: [{unique: {config: {tags: [slow]}}}]}
unit_tests:
- name: is_wrong
  model: people
  config: {tags: [slow]}
  given: [{input: "ref('named')", format: sql, rows: "select 1 as id, 'a' as full_name"}]
  expect: {rows: [{id: 2}]}
"""
MICROBATCH = """\
{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='seen',
          batch_size='%s', begin='2023-12-01', %s) }}
select id, seen from {{ source('raw', 'visits') }}"""
PARTITIONED = "meta={'dagster': {'partitioned': true}}"
MODELS = {
    "named": "{{ config(materialized='ephemeral') }} select * from {{ source('raw', 'users') }}",
    "people": """{{ config(materialized='table') }}
        select id, upper(full_name) as name, 1 as one from {{ ref('named') }}""",
    "priced": """select o.id * rate as price, p.* from {{ source('raw', 'orders') }} o
        join {{ ref('people') }} p on p.id = o.id cross join {{ source('reference', 'rates') }}""",
    "changes": "select id from {{ source('reference', 'history') }}",
    "legacy": "select 1 as id",
    "draft": "select 1 as id",
    "batches": MICROBATCH % ("day", PARTITIONED),
    "years": MICROBATCH % ("year", ""),
    "days": f"""{{{{ config(materialized='incremental', {PARTITIONED}) }}}}
        select id, '{{{{ var("region") }}}}' as region from {{{{ ref('batches') }}}}
        where {{{{ in_window('seen') }}}}""",
}
SNAPSHOT = """{% snapshot history %}
{{ config(unique_key='id', strategy='timestamp', updated_at='seen', target_schema='main') }}
select * from {{ source('raw', 'users') }}
{% endsnapshot %}"""
HOOKED = """{{ config(post_hook="select '" ~ env_var('DBT_DUCKDB_PASSWORD') ~ "'") }}
select length('{{ env_var("DBT_DUCKDB_PASSWORD") }}') as size"""
MACROS = """{% macro in_window(column) %}
{{ column }} >= '{{ var("window_start") }}' and {{ column }} < '{{ var("window_end") }}'
{% endmacro %}

{# dbt-duckdb's own takes microbatch models only with a later DuckDB than the example's. #}
{% materialization incremental, adapter='duckdb' %}
{% if config.get('incremental_strategy') != 'microbatch' %}
{{ return(dbt.materialization_incremental_duckdb()) }}
{% endif %}
{% call statement('main') %}
create table if not exists {{ this }} as select * from ({{ sql }}) limit 0;
insert into {{ this }} {{ sql }}
{% endcall %}
{% do adapter.commit() %}
{{ return({'relations': [this.incorporate(type='table')]}) }}
{% endmaterialization %}"""
SELECTORS = """\
selectors:
- name: current
  default: true
  definition: {union: ["fqn:*", "source:*", {exclude: [legacy]}]}
"""
TABLES = """\
create schema raw;
create table raw.users as select * from
  (values (1, 'ann', timestamp '2024-01-01'), (2, 'bo', timestamp '2024-01-01'))
  rows(id, full_name, seen);
create table raw.orders as select 1 as id, timestamp '9000-01-01' as seen;
create table raw.visits as
  select range as id, timestamp '2024-01-01 12:00' + to_days(range::int) as seen,
  seen as visited_at from range(4);
"""


def recipe(language, words):
    """A part of the manual's recipe for a partitioned pair that feeds a partitioned model."""
    [text] = [b.text for b in blocks(language) if "dbt.md" in b.place and words in b.text]
    return text


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, real_dbt):
    project = DbtProject(tmp_path_factory.mktemp("features") / "shop", real_dbt)
    columns = {"id": "integer", "fullName": "string"}
    project.source(users={"rows": 2, "columns": columns}, orders=1)
    web = project.extractor("tap-web")
    web["config"]["source"] = "web.json"
    web |= yaml.safe_load(recipe("yaml", "partitioned: true"))["extractors"][0]
    project.write("web.json", json.dumps({"visits": {"rows": 1}}))
    project.document["plugins"]["extractors"].append(web)
    annotations = {"exclude": ["draft", "tag:slow"], "automation": "on_new_rows"}
    dbt = project.add_dbt(annotations={"dagster": annotations})
    dbt["commands"]["build"] = "build --vars '{region: eu}'"
    dbt["commands"]["marts"] = "build -s people rates hooked --exclude=tag:slow"
    dbt["commands"]["freshness"] = "source freshness"
    dbt["settings"].append({"name": "password", "sensitive": True})
    project.write(".env", f"DBT_DUCKDB_PASSWORD={SECRET}\n")
    project.save(jobs=[{"name": "marts", "tasks": ["tap-shop target-files", "dbt-duckdb:marts"]}])
    for name, sql in MODELS.items():
        project.write(f"transform/models/{name}.sql", sql)
    project.write("transform/models/daily.sql", recipe("sql", "window_start"))
    project.write("transform/snapshots/history.sql", SNAPSHOT)
    project.write("transform/models/properties.yml", PROPERTIES)
    project.write("transform/macros/all.sql", MACROS)
    project.write("transform/seeds/rates.csv", "rate\n3\n")
    project.write("transform/selectors.yml", SELECTORS)
    project.query(TABLES)
    project.cli("prepare")
    project.calls()
    shutil.copytree(project.root, project.root.with_name("as prepared"))
    return project


@pytest.fixture
def shop(prepared):
    """The project as it was prepared, and in the same place, so that dbt's parse cache holds."""
    shutil.rmtree(prepared.root)
    shutil.copytree(prepared.root.with_name("as prepared"), prepared.root)
    project = copy.copy(prepared)
    project.document = copy.deepcopy(prepared.document)
    return project


def keys(*names):
    return [name.split("/") for name in names]


def test_the_annotations_and_the_default_selector_decide_what_is_an_asset(shop):
    defs = build_meltano_definitions(shop.root)
    dg.Definitions.validate_loadable(defs)

    models = {key for key in asset_keys(defs) if "/" not in key}
    assert models == {*MODELS, "daily", "rates", "history"} - {"named", "legacy", "draft"}
    assert {check.name for check in asset(defs, "people").check_keys} == {"not_null_people_name"}
    assert parents(defs, "priced") == {ORDERS, "people", "rates"}
    assert "reference.rates" not in shop.cli("check", ok=None).stdout


class Layers(DagsterDbtTranslator):
    def get_asset_key(self, dbt_resource_props):
        return super().get_asset_key(dbt_resource_props).with_prefix("dw")


@pytest.mark.long
def test_select_a_translator_and_the_annotations_shape_what_is_built(shop):
    annotations = {
        "select": ["history", "changes"],
        "pool": "warehouse",
        "op_tags": {"size": "large"},
    }
    annotations |= {"deps": ["exchange/rates"], "freshness": {"fail_after": "1d"}}
    shop.document["plugins"]["transformers"][0]["annotations"]["dagster"] = annotations
    shop.document["jobs"] = []
    defs = shop.define(dbt_translator=Layers())

    assert {key for key in asset_keys(defs) if "dw/" in key} == {"dw/history", "dw/changes"}
    assert parents(defs, "dw/history") == {USERS, "exchange/rates"}
    assert parents(defs, "dw/changes") == {"dw/history"}
    changes = asset(defs, "dw/changes")
    assert changes.freshness_policy.fail_window.days == 1
    assert (changes.assets_def.op.pool, changes.assets_def.op.tags["size"]) == (
        "warehouse",
        "large",
    )
    # The view reads the snapshot's table as a source, so dbt by itself would not wait for it.
    result = materialize(defs, keys("dw/changes", "dw/history"))
    assert list(materialized(result)) == ["dw/history", "dw/changes"]
    assert shop.query("select id from changes order by 1") == [(1,), (2,)]


@pytest.mark.long
def test_a_seed_is_built_before_its_source_is_read_and_models_get_their_metadata(shop):
    annotations = shop.document["plugins"]["transformers"][0]["annotations"]["dagster"]
    annotations["include_metadata"] = ["row_count", "column_metadata"]
    defs = build_meltano_definitions(shop.save().root)
    facts = materialized(materialize(defs, ["rates", "people", "priced", "years"]))

    assert shop.query("select * from priced") == [(3, 1, "ANN", 1)]
    counts = {name: each.get("dagster/row_count") for name, each in facts.items()}
    assert counts == {"rates": 1, "people": 2, "years": 4, "priced": None}  # A view is not counted.
    columns = facts["people"]["dagster/column_schema"].columns
    assert [(c.name, c.type, c.description) for c in columns] == [
        ("id", "INTEGER", None),
        ("name", "character varying(256)", "As we greet them."),
        ("one", "INTEGER", None),
    ]

    def lineage(name):
        return {
            column: {f"{dep.asset_key.to_user_string()}.{dep.column_name}" for dep in deps}
            for column, deps in facts[name]["dagster/column_lineage"].deps_by_column.items()
        }

    assert lineage("people") == {"id": {f"{USERS}.id"}, "name": {f"{USERS}.fullName"}, "one": set()}
    assert lineage("years")["id"] == {f"{VISITS}.id"}
    assert lineage("priced") == {
        "price": {f"{ORDERS}.id", "rates.rate"},
        **{name: {f"people.{name}"} for name in ("id", "name", "one")},
    }
    table = {row.data["column"]: row.data for row in facts["priced"][LINEAGE_TABLE].records}
    assert table["name"] == {
        "column": "name",
        "made from": "people.name",
        "starts at": f"{USERS}.fullName",
    }

    outside = dg.DagsterInstance.ephemeral()
    shop.cli("invoke", "dbt-duckdb", "run", "--select", "people", "priced")
    Ticks.of_outside_runs(defs, outside).stored()
    for entry in outside.get_latest_materialization_events(outside.get_asset_keys()).values():
        if not (event := entry and entry.asset_materialization):
            continue
        own = facts[event.asset_key.path[-1]]
        for name in ("dagster/column_schema", LINEAGE_TABLE):
            assert event.metadata[name].value == own[name]
        counts.pop(event.asset_key.path[-1])
    assert set(counts) == {"rates", "years"}


def test_automation_builds_after_new_rows_and_a_failing_source_test_stops_it(shop):
    defs, instance = build_meltano_definitions(shop.root), dg.DagsterInstance.ephemeral()
    cursor = None

    def is_requested():
        nonlocal cursor
        tick = dg.evaluate_automation_conditions(defs, instance, cursor=cursor)
        cursor = tick.cursor
        return bool(tick.get_num_requested(dg.AssetKey("people")))

    assert not is_requested()
    materialize(defs, keys(USERS), instance, checks=[])
    assert is_requested()

    shop.query("insert into raw.users select * from raw.users")
    result = materialize(defs, ["people", "rates"], instance, ok=False)
    assert set(materialized(result)) == {"rates"}
    assert not checked(result)[f"{USERS}:source_unique_raw_users_id"].passed
    assert "`raw.users.id` has 2 values in more than one row" in failure(result)
    assert shop.subcommands() == ["build"], "the warehouse is asked for no metadata unasked"

    assert not is_requested()
    materialize(defs, keys(USERS), instance, checks=[])
    assert not is_requested(), "no row has come"


def test_freshness_is_a_check_on_the_stream_that_fails_no_run_but_a_command(shop):
    defs = build_meltano_definitions(shop.root)
    sources = (USERS, ORDERS, VISITS, "raw/gone")
    checks = [dg.AssetCheckKey(dg.AssetKey(key), "source_freshness") for key in keys(*sources)]
    selected = materialize(defs, [], checks=checks)

    for result in (selected, run_job(defs, "dbt_duckdb_freshness", ok=False)):
        users, orders, visits, gone = (checked(result)[f"{s}:source_freshness"] for s in sources)
        assert [check.passed for check in (users, orders, visits, gone)] == [0, 1, 0, 0]
        assert [check.severity.value for check in (users, visits)] == ["ERROR", "WARN"]
        assert users.description.endswith("days old, and `error_after` is 2 days.")
        assert users.metadata["meltano/max_loaded_at"].value.startswith("2024-01-01T00:00:00")
        assert "gone does not exist" in gone.description
    assert (shop.root / "transform/target/sources.json").exists()


def test_partitioned_models_take_the_window_of_their_stream_and_no_other_model_does(shop):
    defs, instance = build_meltano_definitions(shop.root), dg.DagsterInstance.ephemeral()
    assert asset(defs, "days").partitions_def == asset(defs, VISITS).partitions_def
    partitioned = keys(VISITS, "batches", "days", "daily")
    selection = dg.AssetSelection.assets(*partitioned, "years").without_checks()
    job = dg.Definitions(jobs=[dg.define_asset_job("window", selection)])
    tags = {
        "dagster/asset_partition_range_start": "2024-01-02",
        "dagster/asset_partition_range_end": "2024-01-03",
    }
    run_job(dg.Definitions.merge(defs, job), "window", instance, tags=tags)

    assert shop.query("select id from batches order by 1") == [(1,), (2,)]
    assert shop.query("select * from days order by 1") == [(1, "eu"), (2, "eu")]
    assert shop.query("select id from daily order by 1") == [(1,), (2,)]
    assert shop.query("select count(*) from years") == [(4,)]
    assert ["--event-time-start" in call for call in shop.calls() if "fqn:" in call] == [1, 0]
    for key in partitioned:
        done = instance.get_materialized_partitions(dg.AssetKey(key))
        assert done == {"2024-01-02", "2024-01-03"}


def test_the_command_lines_build_reaches_dagster_and_leaves_no_secret(shop):
    defs, instance = build_meltano_definitions(shop.root), dg.DagsterInstance.ephemeral()
    sensor = Ticks.of_outside_runs(defs, instance)

    def tick():
        return [(type(e).__name__, e.asset_key.to_user_string()) for e in sensor.stored()]

    assert tick() == []
    shop.write("transform/models/hooked.sql", HOOKED)
    shop.cli("run", "marts")
    events = tick()

    [run] = instance.get_runs()  # The models are automated, so their build is stored as a run.
    made = (entry.asset_materialization for entry in instance.all_logs(run.run_id))
    built = [each.asset_key.to_user_string() for each in made if each]
    assert [set(built[:2]), set(built[2:])] == [{USERS, ORDERS}, {"people", "rates"}]
    assert events[-1] == ("AssetCheckEvaluation", "people")
    assert tick() == []
    assert shop.query("select size from hooked") == [(len(SECRET),)]
    assert shop.files_with(SECRET) <= {".env", "warehouse.duckdb"}
    compiled = shop.root / "transform/target/compiled/shop/models/hooked.sql"
    assert "length('*****')" in compiled.read_text()
    assert "select '*****'" in (shop.root / "transform/logs/dbt.log").read_text()


def test_a_job_plans_just_what_its_command_selects(shop):
    layer = build_meltano_definitions(shop.root).resolve_job_def("marts").asset_layer
    planned = {key.to_user_string() for key in layer.executable_asset_keys}
    assert planned == {USERS, ORDERS, "people", "rates"}


def test_the_users_own_dbt_assets_follow_the_streams(shop):
    [path] = shop.root.glob(".meltano/**/manifest.json")

    @dbt_assets(manifest=path, dagster_dbt_translator=MeltanoDbtTranslator(shop.root))
    def models(): ...

    ours = build_meltano_definitions(shop.root, exclude=["dbt-duckdb"])
    defs = dg.Definitions.merge(ours, dg.Definitions(assets=[models]))
    dg.Definitions.validate_loadable(defs)
    assert parents(defs, "people") == {USERS}
    assert parents(defs, "priced") == {ORDERS, "people", "rates"}
    assert asset(defs, "people").assets_def.op.name == "models"
