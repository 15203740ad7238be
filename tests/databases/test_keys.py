"""Matching keys with a table's, for the types and drivers that no loader in these tests has."""

import datetime as dt
import re
from contextlib import closing
from decimal import Decimal
from functools import partial

import duckdb
import pytest

from meltano_dagster.databases.in_plugin.database import DbApi, TableName
from meltano_dagster.databases.in_plugin.dialects.duckdb import DuckDb
from meltano_dagster.databases.in_plugin.dialects.postgres import Postgres
from meltano_dagster.databases.in_plugin.keys import Column, Speller, is_older

TABLE = TableName(None, "public", "t")


def missing(speller, keys, lookup):
    found = speller.find(keys, lookup)
    return [key for place, key in enumerate(keys) if place not in found]


@pytest.fixture
def connection(postgres):
    import psycopg2

    with closing(psycopg2.connect(postgres.uri.replace("+psycopg2", ""))) as opened:
        yield opened


@pytest.mark.slow
def test_a_key_is_found_as_postgres_stores_it(postgres, connection):
    database = Postgres(connection)
    for type_name, stored, absent in [
        ("numeric(6, 2)", Decimal("1.005"), Decimal("1.02")),
        ("numeric", Decimal("1" * 40 + ".10"), Decimal("1" * 40 + ".11")),
        ("double precision", Decimal("0.30000000000000004"), Decimal("0.31")),
        ("bigint", "0042", 43),
        ("bigint", 2**53, 2**53 + 1),
        ("bigint", 1, Decimal(f"{2**53 + 1}.0")),
        ("char(5)", "ab", "abc"),
        ("text", 12, 13),
        ("boolean", True, False),
        ("timestamp(3)", "2024-01-01T10:00:00.9996Z", "2024-01-01T10:00:00.5Z"),
        ("timestamptz", "2024-01-01T10:00:00+0530", "2024-01-01T10:00:00Z"),
        ("time", "10:00:00.25", "10:00:01"),
        ("date", "2024-01-01T00:00:00Z", "2024-01-02"),
    ]:
        postgres.query(
            f"DROP TABLE IF EXISTS t; CREATE TABLE t (id {type_name}); INSERT INTO t VALUES (%s)",
            [str(stored)],
        )
        columns = database.columns(TABLE)
        for find in (database.find, database.scan_for):
            speller = Speller(columns, dt.timezone.utc, is_untyped=False)
            absent_keys = missing(speller, [[stored], [absent]], partial(find, TABLE, columns, []))
            assert (absent_keys, speller.unreadable) == ([[absent]], 0), type_name
        database.rest()


@pytest.mark.slow
def test_the_plain_sql_for_redshift_and_snowflake_finds_keys(postgres, connection):
    postgres.query("""CREATE TABLE t (a int, "b%" text); INSERT INTO t VALUES (1, 'x'), (2, 'y')""")
    database = DbApi(connection, "redshift")
    columns = sorted(database.columns(TABLE), key=lambda column: column.name)
    lookup = partial(database.find, TABLE, columns, [])
    assert missing(Speller(columns, None, False), [[1, "x"], [1, "y"]], lookup) == [[1, "y"]]
    assert (database.count(TABLE), database.count(TABLE, 1)) == (2, 1)
    assert database.columns(TABLE._replace(name="none")) == []


@pytest.mark.slow
def test_keys_are_probed_for_even_if_the_index_is_not_unique(postgres, connection):
    postgres.query(
        "CREATE TABLE t WITH (autovacuum_enabled = false) AS "
        "SELECT n AS id, n AS ranged FROM generate_series(1, 50000) AS n; "
        "CREATE INDEX ON t (id); CREATE INDEX ON t USING brin (ranged)"
    )
    database = Postgres(connection)
    key, ranged = ([each] for each in sorted(database.columns(TABLE), key=lambda c: c.name))
    assert (database.is_indexed(TABLE, key), database.is_indexed(TABLE, ranged)) == (True, False)

    assert database.find(TABLE, key, [], [[50000], [50001]]) == [(50000,)]

    cursor = connection.cursor()
    cursor.execute("SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 't'")
    assert cursor.fetchall() == [(0,)]


@pytest.mark.parametrize(
    ("first", "second", "is_merged"),
    [
        ("10:00:00.0000001Z", "10:00:00.0000002Z", True),
        ("10:00:00.0000004Z", "10:00:00.0000006Z", False),  # A loader may round them apart.
        ("10:00:00.5Z", "12:00:00.500+02:00", False),
    ],
)
def test_keys_that_a_column_stores_alike_have_lost_a_row(first, second, is_merged):
    speller = Speller([Column.of("at", "timestamp")], dt.timezone.utc, False, finds_merged=True)
    keys = [[f"2024-01-01T{time}"] for time in (first, second)]
    assert missing(speller, keys, lambda wanted: wanted) == (keys[1:] if is_merged else [])


def test_a_collation_that_ignores_case_raises_no_alarm():
    speller = Speller([Column.of("id", "NVARCHAR(50)")], None, is_untyped=False)
    assert missing(speller, [["Ann"], ["Bob"]], lambda _: [["ANN "]]) == [["Bob"]]


@pytest.mark.parametrize(
    ("stored", "sent", "expected"),
    [
        (9, 10, True),
        ("9", "10", True),
        (Decimal("10.00"), Decimal("10.004"), False),
        (1.7e18, 1700000000000000001, False),
        ("2024-01-01 09:59:59", "2024-01-01T10:00:00Z", True),
        ("2024-01-01 10:00:00", "2024-01-01T10:00:00.999Z", False),
        # A loader may move a time to UTC, or drop its offset.
        ("2024-01-01 08:00:00", "2024-01-01T10:00:00+02:00", False),
        ("2024-01-01 10:00:00", "2024-01-01T10:00:00-02:00", False),
        ("2024-01-01 09:00:00+00", "2024-01-01T10:00:00Z", True),
        ("2024-01-01 10:00:00+09", "2024-01-01T10:00:00", False),
        ("2024-01-01 10:00:01", "2024-01-01T10:00:00.6Z", False),
        # An update of a few minutes does not hide among the hours between those zones.
        ("2024-01-01 11:55:00", "2024-01-01T10:00:00-02:00", True),
        ("2024-01-01 09:55:00+00", "2024-01-01T10:00:00", True),
        ("2024-01-01 12:05:00", "2024-01-01T10:00:00-02:00", False),
        (dt.date(2024, 1, 1), "2024-01-01T10:00:00Z", False),
        (dt.date(2024, 1, 1), "2024-01-02", True),
        (None, 1, True),
        (None, "2024-01-01", True),
        (None, "0000-00-00 00:00:00", False),
        (None, None, False),
        ("a", "b", False),
        ("2024-01-01", "2024-13-01", False),
        ("0001-01-01 00:00:00", "0001-01-01T00:00:01+02:00", False),
    ],
)
def test_a_row_is_older_only_if_no_way_of_storing_explains_it(stored, sent, expected):
    assert is_older(stored, sent, [dt.timezone.utc, None]) is expected


@pytest.mark.parametrize("kind", ["HUGEINT", "VARCHAR"])
def test_duckdb_finds_a_few_keys_by_its_index_and_many_by_a_scan(kind, tmp_path):
    profile, table = tmp_path / "profile.json", TableName(None, "main", "t")
    key, more = [Column.of("id", kind)], [Column.of("note", "VARCHAR")]
    with duckdb.connect() as connection:
        connection.execute(f"CREATE TABLE t (id {kind} PRIMARY KEY, note VARCHAR)")
        connection.execute("INSERT INTO t SELECT range, 'row ' || range FROM range(50000)")
        connection.execute(f"SET enable_profiling = json; SET profiling_output = '{profile}'")

        for numbers, scan in [([7, 49_999], "Index Scan"), (range(300), "Sequential Scan")]:
            keys = [(str(number),) for number in (*numbers, 50_000)]
            rows = DuckDb(connection).find(table, key, more, keys)
            assert {note for _, note in rows} == {f"row {number}" for number in numbers}
            assert scan in profile.read_text()
        assert list(DuckDb(connection).find(table, key, more, [("it's none",)])) == []
        assert list(DuckDb(connection).find(table, key, more, [("7\0",)])) == []


def test_duckdb_skips_the_blocks_that_cannot_hold_a_key_of_two_columns_or_the_newest_row(tmp_path):
    profile, table = tmp_path / "profile.json", TableName(None, "main", "t")
    key = [Column.of("a", "BIGINT"), Column.of("b", "VARCHAR")]
    keys = [(399_998, "4"), (399_999, "5"), (399_999, "4")]

    def rows_read():
        return max(map(int, re.findall(r'"operator_cardinality": (\d+)', profile.read_text())))

    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE t AS SELECT range a, (a % 7)::TEXT b FROM range(400000)")
        connection.execute(f"SET enable_profiling = json; SET profiling_output = '{profile}'")
        database = DuckDb(connection)

        assert sorted(database.find(table, key, [], keys)) == keys[:2]
        assert rows_read() < 10
        assert database.greatest(table, key[0], "399995") == 399_999
        assert rows_read() < 10
        assert database.greatest(table, key[0], "500000") == 399_999
