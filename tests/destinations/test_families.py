"""What a loader's settings say of where it writes, and how."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.destinations.destination import Destination, Table, tables_for
from meltano_dagster.destinations.files import files_written
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace

RAW = {"default_target_schema": "raw"}
MAPPED = RAW | {"schema_mapping": {"public": {"target_schema": "app"}}}
COLUMNS = {"project": "p", "denormalized": True}
SERVER = RAW | {"host": "db", "port": 5432, "database": "crm", "user": "a", "password": "s3cret"}


def loader(name, config, *, pip_url="", target_schema=None):
    """A destination from `postgres--meltanolabs`, where the variant may be left out."""
    kind, _, variant = name.partition("--")
    return Destination(f"target-{kind}", variant or None, pip_url, config, target_schema)


@pytest.mark.parametrize(
    ("name", "config", "stream", "expected"),
    [
        ("postgres--meltanolabs", RAW, "public-users", "raw.users"),
        ("postgres--meltanolabs", RAW, "Order Items", "raw.Order Items"),
        ("postgres--meltanolabs", {}, "public-users", "melty.users"),
        ("postgres--meltanolabs", SERVER, "users", "crm.raw.users"),
        ("postgres", SERVER | {"sqlalchemy_url": "postgresql://a:b/c?@h/erp"}, "a", "erp.raw.a"),
        ("postgres--transferwise", RAW, "db-public-order-items", "raw.order_items"),
        ("postgres--transferwise", MAPPED, "public-Users", "app.users"),
        ("postgres--transferwise", MAPPED, "db-public-users", "app.users"),
        ("postgres--transferwise", MAPPED, "public", "raw.public"),
        ("postgres--datamill-co", {"postgres_schema": "s"}, "public-users", "s.public_users"),
        ("duckdb--jwills", MAPPED, "sales-v1.orders", "raw.v1_orders"),
        ("duckdb", RAW | {"path": "a.db", "filepath": "b.db"}, "users", "a.raw.users"),
        ("duckdb", {"default_target_schema": " ", "schema_mapping": 1}, "a-b", "b"),
        ("snowflake--meltanolabs", {"schema": "s"}, "users", "S.USERS"),
        ("snowflake--meltanolabs", {"schema": "s"}, "public-users", "PUBLIC.USERS"),
        ("snowflake--meltanolabs", {"schema": "s"}, "a-b-c-users", "S.USERS"),
        ("snowflake--meltanolabs", RAW, "2024 Café (new)", "RAW.C024_CAF_NEW"),
        ("snowflake--meltanolabs", RAW | {"use_raw_stream_names": True}, "a-b", "RAW.A_B"),
        ("redshift--ticketswap", RAW, "public-Order Items", "raw.order_items"),
        ("bigquery--z3z1ma", {"dataset": "d"}, "public-Order Items", "d.public_order_items"),
        ("bigquery--z3z1ma", {"dataset": "d", "generate_view": True}, "a", "d.a d.a_view"),
        ("bigquery--adswerve", {"dataset_id": "d", "table_suffix": "_v1"}, "a", "d.a_v1"),
        ("bigquery--jmriego", RAW | {"dataset_id": "d"}, "public-users (eu)", "raw.users__eu_"),
        ("mssql--storebrand", {}, "public-OrderItems", "dbo.order_items"),
        ("mssql--meltanolabs", RAW, "Account_History", "raw.account__history"),
        ("mssql--storebrand", RAW | {"table_prefix": "x_"}, "users", "raw.x_users"),
        ("mysql--thkwag", RAW | {"database": "d"}, "public-OrderItems", "raw.order_items"),
        ("mysql--thkwag", {"database": "d"}, "shop-_users", "shop.users_"),
        ("mysql--thkwag", {"database": "d"}, "users", "d.users"),
        ("clickhouse--shaped-ai", RAW | {"database": "d"}, "public-users", "d.users"),
        ("clickhouse--shaped-ai", {"database": "d", "table_name": "t"}, "users", "d.t"),
        ("clickhouse--shaped-ai", {"database": "d", "sqlalchemy_url": "x://h/e"}, "a", "e.a"),
        ("sqlite--meltanolabs", {"database": "d"}, "public-HTTPLogs", "public_http_logs"),
        ("unheard-of", {"schema": "s"}, "public-users", "s.users s.public_users"),
        ("jsonl", {"destination_path": "/srv/output/"}, "public-users", "output.public-users"),
        ("jsonl", {}, "users", ""),
        ("hubspot", {"token": "t"}, "users", ""),
    ],
)
def test_where_loaders_store_a_stream(name, config, stream, expected):
    assert " ".join(map(str, tables_for(stream, loader(name, config)))) == expected


def test_a_custom_loader_is_known_by_its_package():
    custom = loader("warehouse", MAPPED, pip_url="pipelinewise-target-snowflake==2.3.0")
    assert tables_for("public-users", custom) == (Table("app", "USERS", None, "snowflake"),)


def test_further_pins_do_not_change_what_a_loader_is():
    files = loader("parquet", {"destination_path": "out"}, pip_url="target-parquet duckdb")
    database = loader("duckdb", RAW, pip_url="target-duckdb jsonschema")
    assert not loader("own", {}, pip_url="-e ./loader orjson").writes_files
    assert [tables_for("a", each)[0].engine for each in (files, database)] == ["parquet", "duckdb"]


def test_the_target_schema_extra_counts_only_when_no_setting_names_one():
    assert tables_for("a", loader("oracle", {}, target_schema="extra"))[0].schema == "extra"
    assert tables_for("a", loader("oracle", RAW, target_schema="extra"))[0].schema == "raw"


@pytest.mark.parametrize(
    ("name", "config", "overwrites", "appends"),
    [
        ("postgres--meltanolabs", {"load_method": "overwrite"}, False, False),
        ("postgres--meltanolabs", {"load_method": "append-only"}, False, False),
        ("snowflake--meltanolabs", {"load_method": "overwrite"}, True, False),
        ("snowflake--meltanolabs", {"load_method": "append-only"}, False, True),
        ("snowflake--meltanolabs", {}, False, False),
        ("bigquery--z3z1ma", {"project": "p"}, False, True),
        ("bigquery--z3z1ma", {"project": "p", "upsert": True}, False, True),
        ("bigquery--z3z1ma", COLUMNS | {"upsert": True}, False, False),
        ("bigquery--z3z1ma", COLUMNS | {"upsert": " True"}, False, False),
        ("bigquery--z3z1ma", COLUMNS | {"upsert": "false", "overwrite": "False"}, False, True),
        ("bigquery--z3z1ma", COLUMNS | {"upsert": '["!a"]', "overwrite": "[]"}, False, True),
        ("bigquery--z3z1ma", {"project": "p", "overwrite": "a*, !ab"}, True, False),
        ("bigquery--z3z1ma", {"project": "p", "overwrite": ["a*", "!ab"]}, True, False),
        ("bigquery--adswerve", {"replication_method": "TRUNCATE"}, True, False),
        ("bigquery--adswerve", {"replication_method": "append"}, False, True),
        ("csv--meltanolabs", {"overwrite_behavior": "append_records"}, True, False),
        ("csv--meltanolabs", {"file_naming_scheme": "{stream_name}{timestamp}"}, False, True),
        ("jsonl", {}, False, True),
        ("duckdb", {}, False, False),
        ("unheard-of", {"load_method": "overwrite"}, True, False),
    ],
)
def test_how_loaders_load(name, config, overwrites, appends):
    destination = loader(name, config)
    assert (destination.overwrites, destination.appends) == (overwrites, appends)


@pytest.mark.parametrize("patterns", [["a*", "!ab"], '["a*", "!ab"]', "a*, !ab"])
def test_bigquerys_loader_overwrites_the_streams_that_its_last_matching_pattern_chooses(patterns):
    family = loader("bigquery--z3z1ma", {"project": "p", "overwrite": patterns}).family
    assert [family.overwrites(stream) for stream in ("aa", "ab", "b")] == [True, False, False]


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"password": "other", "batch_size_rows": 5}, True),
        ({"sqlalchemy_url": "postgresql+psycopg://b:x/y@DB/crm?sslmode=require"}, True),
        ({"stream_maps": {"users": {"email": None}}}, True),
        ({"stream_maps": {"users": {"__alias__": "people"}}}, False),
        ({"default_target_schema": "scratch"}, False),
        ({"database": "erp"}, False),
        ({"port": 5433}, False),
    ],
)
def test_a_location_changes_only_with_the_tables(change, is_same):
    before, after = (loader("postgres--meltanolabs", SERVER | c).location for c in ({}, change))
    assert (before == after) is is_same
    assert "s3cret" not in str(after)


def test_only_a_known_loader_has_a_location_or_harmless_settings():
    known, unknown = loader("postgres--meltanolabs", SERVER), loader("unheard-of", SERVER)
    assert unknown.location is None
    assert not unknown.stays_put(["batch_size_rows"])
    assert known.stays_put(["batch_size_rows", "use_copy"])
    assert not known.stays_put(["batch_size_rows", "stream_maps"])


@pytest.mark.parametrize(
    ("name", "variant", "config", "expected"),
    [
        ("target-duckdb", None, {"path": "a.duckdb", "filepath": "b.duckdb"}, ["a.duckdb"]),
        ("target-duckdb", None, {"path": "md:shop", "filepath": "b.duckdb"}, []),
        ("target-sqlite", "meltanolabs", {"database": "shop.v1"}, ["shop.db"]),
        ("target-own", None, {"sqlalchemy_url": "sqlite:///out/a.db?timeout=5"}, ["out/a.db"]),
    ],
)
def test_the_file_that_is_locked_is_the_one_written(project, name, variant, config, expected):
    project.target.update(name=name, variant=variant, config=config)
    workspace = Workspace(MeltanoProject(project.save().root))
    [plugin] = workspace.project.plugins_of(PluginType.LOADERS)
    files = files_written(workspace, workspace.resolver.plugin(plugin), project.root)
    assert files == [project.root.resolve() / path for path in expected]


@given(
    st.text(),
    st.sampled_from(["duckdb", "sqlite", "mssql--storebrand", "mysql--thkwag", "other"]),
)
def test_any_stream_gives_distinct_named_tables(stream, name):
    tables = tables_for(stream, loader(name, RAW))
    assert len(set(tables)) == len(tables)
    assert all(table.name for table in tables)
