import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.dbt.sources import Links, Source, link_sources, sources_of
from meltano_dagster.destinations.destination import Destination, Table, tables_for

RAW = {"default_target_schema": "raw"}
MAPPED = RAW | {"schema_mapping": {"public": {"target_schema": "app"}}}


def loader(name, config, *, pip_url="", target_schema=None):
    """A destination from `postgres--meltanolabs`, where the variant may be left out."""
    kind, _, variant = name.partition("--")
    return Destination(f"target-{kind}", variant or None, pip_url, config, target_schema)


def manifest(adapter="duckdb", **fields):
    node = {"name": "users", "identifier": "users", "schema": "raw", "database": "dev", **fields}
    return {"metadata": {"adapter_type": adapter}, "sources": {"source.users": node}}


def link(manifest, stream="users", **destinations):
    loaded = {key: tables_for(stream, destination) for key, destination in destinations.items()}
    return link_sources(sources_of(manifest), loaded)


@pytest.mark.parametrize(
    ("name", "config", "stream", "expected"),
    [
        ("postgres--meltanolabs", RAW, "public-users", "raw.users"),
        ("postgres--meltanolabs", RAW, "Order Items", "raw.Order Items"),
        ("postgres--meltanolabs", {}, "public-users", "melty.users"),
        ("postgres--transferwise", RAW, "db-public-order-items", "raw.order_items"),
        ("postgres--transferwise", MAPPED, "public-Users", "app.users"),
        ("postgres--transferwise", MAPPED, "db-public-users", "app.users"),
        ("postgres--transferwise", MAPPED, "public", "raw.public"),
        ("duckdb--jwills", MAPPED, "sales-v1.orders", "raw.v1_orders"),
        ("duckdb", {"default_target_schema": " ", "schema_mapping": 1}, "a-b", "None.b"),
        ("snowflake--meltanolabs", {"schema": "s"}, "users", "s.users"),
        ("snowflake--meltanolabs", {"schema": "s"}, "public-users", "public.users"),
        ("snowflake--meltanolabs", {"schema": "s"}, "a-b-c-users", "s.users"),
        ("snowflake--meltanolabs", RAW, "2024 Café (new)", "raw.c024_caf_new"),
        ("snowflake--meltanolabs", RAW | {"use_raw_stream_names": True}, "a-b", "raw.a_b"),
        ("redshift--ticketswap", RAW, "public-Order Items", "raw.order_items"),
        ("bigquery--z3z1ma", {"dataset": "d"}, "public-Users", "d.public_users"),
        ("bigquery--z3z1ma", {"dataset": "d", "generate_view": True}, "a", "d.a d.a_view"),
        ("bigquery--adswerve", {"dataset_id": "d", "table_suffix": "_v1"}, "a", "d.a_v1"),
        ("bigquery--jmriego", RAW | {"dataset_id": "d"}, "public-users", "raw.users"),
        ("mssql--storebrand", {}, "public-OrderItems", "dbo.order_items"),
        ("mssql--storebrand", RAW | {"table_prefix": "x_"}, "users", "raw.x_users"),
        ("clickhouse--shaped-ai", RAW | {"database": "d"}, "public-users", "d.users"),
        ("clickhouse--shaped-ai", {"database": "d", "table_name": "t"}, "users", "d.t"),
        ("sqlite--meltanolabs", {"database": "d"}, "public-HTTPLogs", "None.public_http_logs"),
        ("unheard-of", {"schema": "s"}, "public-users", "s.users s.public_users"),
        ("jsonl", {"destination_path": "/srv/output/"}, "public-users", "output.public-users"),
        ("jsonl", {}, "users", ""),
        ("hubspot", {"token": "t"}, "users", ""),
    ],
)
def test_where_loaders_store_a_stream(name, config, stream, expected):
    tables = tables_for(stream, loader(name, config))
    assert " ".join(f"{table.schema}.{table.name}" for table in tables) == expected


def test_a_custom_loader_is_known_by_its_package():
    custom = loader("warehouse", MAPPED, pip_url="pipelinewise-target-snowflake==2.3.0")
    assert tables_for("public-users", custom) == (Table("app", "users", None, "snowflake"),)


def test_further_pins_do_not_change_what_a_loader_is():
    files = loader("parquet", {"destination_path": "out"}, pip_url="target-parquet duckdb")
    database = loader("duckdb", RAW, pip_url="target-duckdb jsonschema")
    assert [tables_for("a", each)[0].engine for each in (files, database)] == ["parquet", "duckdb"]


def test_the_target_schema_extra_counts_only_when_no_setting_names_one():
    assert tables_for("a", loader("oracle", {}, target_schema="extra"))[0].schema == "extra"
    assert tables_for("a", loader("oracle", RAW, target_schema="extra"))[0].schema == "raw"


def test_sources_are_linked_ambiguous_or_unlinked_whatever_their_case():
    sources = [Source(name, "RAW", name.upper()) for name in ("users", "orders", "rates")]
    loaded = {1: [Table("raw", "Users")], 2: [Table("raw", "orders")], 3: [Table("Raw", "orders")]}
    assert link_sources(sources, loaded) == Links({"users": 1}, {"orders": (2, 3)}, ("rates",))


def test_two_sources_may_read_one_table():
    sources = [Source("a", "raw", "users"), Source("b", "raw", "users")]
    assert link_sources(sources, {1: [Table("raw", "users")]}).linked == {"a": 1, "b": 1}


def test_a_stream_fills_only_its_likeliest_table():
    sources = [Source("whole", "raw", "public_users"), Source("last", "raw", "users")]
    loaded = {1: [Table("raw", "users"), Table("raw", "public_users")]}
    assert link_sources(sources, loaded).linked == {"last": 1}
    assert link_sources(sources[:1], loaded).linked == {"whole": 1}


def test_an_exact_schema_beats_an_unknown_one():
    sources = [Source("a", "raw", "users")]
    unknown = {"unknown": [Table(None, "users")], "elsewhere": [Table("other", "users")]}
    assert link_sources(sources, unknown).linked == {"a": "unknown"}
    exact = {"exact": [Table("raw", "users")]}
    assert link_sources(sources, unknown | exact).linked == {"a": "exact"}


def test_a_stream_of_unknown_schema_does_not_choose_between_two_tables():
    sources = [Source("a", "app", "users"), Source("b", "crm", "users")]
    assert link_sources(sources, {1: [Table(None, "users")]}).unlinked == ("a", "b")


@pytest.mark.parametrize("path", ["/srv/output/DEV.duckdb", "md:dev?saas_mode=true"])
def test_the_database_tells_two_loaders_apart(path):
    dev, prod = (loader("duckdb", RAW | {"filepath": file}) for file in (path, "prod.duckdb"))
    assert link(manifest(), dev=dev, prod=prod).linked == {"source.users": "dev"}
    assert link(manifest(), prod=prod).linked == {}


def test_a_url_overrides_the_database_setting():
    config = RAW | {"database": "unused", "sqlalchemy_url": "postgresql:///dev"}
    assert link(manifest("postgres"), only=loader("postgres", config)).linked


@pytest.mark.parametrize("adapter", ["postgres", "redshift"])
def test_the_adapter_tells_two_loaders_apart(adapter):
    loaders = {name: loader(name, RAW) for name in ("postgres", "snowflake", "sqlite")}
    assert link(manifest(adapter), **loaders).linked == {"source.users": "postgres"}


def test_a_table_is_matched_by_its_identifier():
    assert link(manifest(identifier='"people"'), "people", only=loader("duckdb", RAW)).linked
    assert not link(manifest(identifier="people"), "users", only=loader("duckdb", RAW)).linked


KEYED = {"meta": {"dagster": {"asset_key": ["mine"]}}}


@pytest.mark.parametrize("fields", [KEYED, {"config": KEYED}])
def test_a_source_with_an_asset_key_is_left_alone(fields):
    assert link(manifest(**fields), only=loader("duckdb", RAW)) == Links({}, {}, ())


@pytest.mark.parametrize(
    ("relation", "expected"),
    [
        ("'../output/users.jsonl'", "jsonl"),
        ("'/srv/output/users/*.parquet'", "parquet"),
        ("'output/users-*.gz.parquet'", "parquet"),
        ("read_parquet('output/users/**/*', union_by_name=true)", "parquet"),
        ("'s3://bucket/exports/users.parquet'", None),
        ("'output/users.csv'", None),
        ("(select 1)", None),
    ],
)
def test_an_external_source_is_linked_to_the_loader_of_its_files(relation, expected):
    folder = {"destination_path": "output"}
    links = link(
        manifest(schema="output", meta={"external_location": "..."}, relation_name=relation),
        jsonl=loader("jsonl", folder),
        parquet=loader("parquet", folder),
        duckdb=loader("duckdb", {"default_target_schema": "output"}),
    )
    assert (links.linked.get("source.users"), links.ambiguous) == (expected, {})


def test_neither_files_nor_a_duckdb_plugin_are_a_table():
    assert not link(manifest(), only=loader("csv", {"destination_path": "raw"})).linked
    assert not link(manifest(meta={"plugin": "excel"}), only=loader("duckdb", RAW)).linked


@given(
    st.text(),
    st.sampled_from(["duckdb", "sqlite", "mssql--storebrand", "snowflake--meltanolabs", "other"]),
)
def test_any_stream_gives_distinct_named_tables(stream, name):
    tables = tables_for(stream, loader(name, RAW))
    assert len(set(tables)) == len(tables)
    assert all(table.name for table in tables)


places = st.tuples(st.sampled_from([None, "x", "X", "y"]), st.sampled_from("aAb"))


@given(st.lists(places, max_size=6), st.lists(places, max_size=6))
def test_links_fit_and_do_not_depend_on_order(read, written):
    sources = [Source(str(number), *place) for number, place in enumerate(read)]
    loaded = {number: [Table(*place)] for number, place in enumerate(written)}
    links = link_sources(sources, loaded)

    assert sorted([*links.linked, *links.ambiguous, *links.unlinked]) == [
        source.unique_id for source in sources
    ]
    assert link_sources(sources[::-1], dict(reversed(loaded.items()))).linked == links.linked
    for unique_id, key in links.linked.items():
        (schema, name), (its_schema, its_name) = read[int(unique_id)], written[key]
        assert name.lower() == its_name.lower()
        assert its_schema is None or its_schema.lower() == schema.lower()
