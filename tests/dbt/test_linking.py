import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.dbt.sources import Source, built_sources, link_sources, sources_of
from meltano_dagster.destinations.destination import Destination, Table, tables_for
from tests.support.dbt import node, source

RAW = {"default_target_schema": "raw"}


def loader(name, config, *, pip_url="", target_schema=None):
    """A destination from `postgres--meltanolabs`, where the variant may be left out."""
    kind, _, variant = name.partition("--")
    return Destination(f"target-{kind}", variant or None, pip_url, config, target_schema)


def manifest(adapter="duckdb", **fields):
    users = {"name": "users", "identifier": "users", "schema": "raw", "database": "dev", **fields}
    return {"metadata": {"adapter_type": adapter}, "sources": {"source.users": users}}


def link(manifest, stream="users", **destinations):
    loaded = {key: tables_for(stream, destination) for key, destination in destinations.items()}
    return link_sources(sources_of(manifest), loaded).get("source.users")


def test_a_source_has_every_stream_that_fills_it_whatever_their_case():
    sources = [Source(name, "RAW", name.upper()) for name in ("users", "orders", "rates")]
    loaded = {1: [Table("raw", "Users")], 2: [Table("raw", "orders")], 3: [Table("Raw", "orders")]}
    assert link_sources(sources, loaded) == {"users": [1], "orders": [2, 3], "rates": []}


def test_two_sources_may_read_one_table():
    sources = [Source("a", "raw", "users"), Source("b", "raw", "users")]
    assert link_sources(sources, {1: [Table("raw", "users")]}) == {"a": [1], "b": [1]}


def test_a_stream_fills_only_its_likeliest_table():
    sources = [Source("whole", "raw", "public_users"), Source("last", "raw", "users")]
    loaded = {1: [Table("raw", "users"), Table("raw", "public_users")]}
    assert link_sources(sources, loaded) == {"whole": [], "last": [1]}
    assert link_sources(sources[:1], loaded) == {"whole": [1]}


def test_an_exact_schema_beats_an_unknown_one():
    sources = [Source("a", "raw", "users")]
    unknown = {"unknown": [Table(None, "users")], "elsewhere": [Table("other", "users")]}
    assert link_sources(sources, unknown) == {"a": ["unknown"]}
    exact = {"exact": [Table("raw", "users")]}
    assert link_sources(sources, unknown | exact) == {"a": ["exact"]}


def test_a_stream_of_unknown_schema_does_not_choose_between_two_tables():
    sources = [Source("a", "app", "users"), Source("b", "crm", "users")]
    assert link_sources(sources, {1: [Table(None, "users")]}) == {"a": [], "b": []}


@pytest.mark.parametrize("path", ["/srv/output/DEV.duckdb", "md:dev?saas_mode=true"])
def test_the_database_tells_two_loaders_apart(path):
    dev, prod = (loader("duckdb", RAW | {"filepath": file}) for file in (path, "prod.duckdb"))
    assert link(manifest(), dev=dev, prod=prod) == ["dev"]
    assert link(manifest(), prod=prod) == []


def test_a_url_overrides_the_database_setting():
    config = RAW | {"database": "unused", "sqlalchemy_url": "postgresql:///dev"}
    assert link(manifest("postgres"), only=loader("postgres", config))
    assert not link(manifest("postgres", database="unused"), only=loader("postgres", config))


@pytest.mark.parametrize("adapter", ["postgres", "redshift"])
def test_the_adapter_tells_two_loaders_apart(adapter):
    loaders = {name: loader(name, RAW) for name in ("postgres", "snowflake", "sqlite")}
    assert link(manifest(adapter), **loaders) == ["postgres"]


def test_a_table_is_matched_by_its_identifier():
    assert link(manifest(identifier='"people"'), "people", only=loader("duckdb", RAW))
    assert not link(manifest(identifier="people"), "users", only=loader("duckdb", RAW))


KEYED = {"meta": {"dagster": {"asset_key": ["mine"]}}}


@pytest.mark.parametrize("fields", [KEYED, {"config": KEYED}])
def test_a_source_with_an_asset_key_is_left_alone(fields):
    assert link(manifest(**fields), only=loader("duckdb", RAW)) is None


@pytest.mark.parametrize(
    ("relation", "expected"),
    [
        ("'../output/users.jsonl'", "jsonl"),
        ("'/srv/output/users/*.parquet'", "parquet"),
        ("'output/users-*.gz.parquet'", "parquet"),
        ("read_parquet('output/users/**/*', union_by_name=true)", "parquet"),
        ("'../output/*.parquet'", "parquet"),
        ("read_parquet('output/**/*')", "parquet"),
        ("'output/orders*.parquet'", None),
        ("'*.parquet'", None),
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
    assert links == ([expected] if expected else [])


def test_neither_files_nor_a_duckdb_plugin_are_a_table():
    assert not link(manifest(), only=loader("csv", {"destination_path": "raw"}))
    assert not link(manifest(meta={"plugin": "excel"}), only=loader("duckdb", RAW))


places = st.tuples(st.sampled_from([None, "x", "X", "y"]), st.sampled_from("aAb"))


@given(st.lists(places, max_size=6), st.lists(places, max_size=6))
def test_links_fit_and_do_not_depend_on_order(read, written):
    sources = [Source(str(number), *place) for number, place in enumerate(read)]
    loaded = {number: [Table(*place)] for number, place in enumerate(written)}
    links = link_sources(sources, loaded)

    assert list(links) == [each.unique_id for each in sources]
    backwards = link_sources(sources[::-1], dict(reversed(loaded.items())))
    assert {unique_id: keys[::-1] for unique_id, keys in backwards.items()} == links
    for unique_id, keys in links.items():
        schema, name = read[int(unique_id)]
        for its_schema, its_name in (written[key] for key in keys):
            assert name.lower() == its_name.lower()
            assert its_schema is None or its_schema.lower() == schema.lower()


def test_a_source_that_reads_a_whole_folder_has_all_of_its_streams():
    files = loader("parquet", {"destination_path": "output"})
    loaded = {stream: tables_for(stream, files) for stream in ("users", "orders")}
    reading = manifest(meta={"external_location": "..."}, relation_name="'output/*.parquet'")
    assert link_sources(sources_of(reading), loaded) == {"source.users": ["users", "orders"]}


def test_a_source_has_the_node_that_builds_its_table_unless_that_reads_it():
    def project(*nodes):
        parts = {"metadata": {"adapter_type": "duckdb"}, "nodes": {}, "sources": {}}
        for each in nodes:
            parts["sources" if "source_name" in each else "nodes"][each["unique_id"]] = each
        return parts

    rates, history, far = source("Rates"), source("history"), source("rates", schema="far")
    current = node("model", "current", history, schema="main", alias="current")
    own = project(
        *(rates, history, far, current),
        node("seed", "prices", schema="raw", alias="rates"),
        node("snapshot", "history", current, schema="raw", alias="history"),
    )
    assert built_sources({"own": own, "other": project(history)}) == {
        ("own", "source.shop.raw.Rates"): ("own", "seed.shop.prices"),
        ("other", "source.shop.raw.history"): ("own", "snapshot.shop.history"),
    }
