"""Matching keys with a table's, for the types and drivers that no loader in these tests has."""

import datetime as dt
from contextlib import closing
from decimal import Decimal
from functools import partial

import pytest

from meltano_dagster.destinations.inspector_process.databases import DbApi, Postgres, TableName
from meltano_dagster.destinations.inspector_process.keys import Column, Speller

TABLE = TableName(None, "public", "t")


@pytest.fixture
def connection(postgres):
    import psycopg2

    with closing(psycopg2.connect(postgres.uri.replace("+psycopg2", ""))) as opened:
        yield opened


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type_name", "stored", "absent"),
    [
        ("numeric(6, 2)", Decimal("1.005"), Decimal("1.02")),
        ("numeric", Decimal("1" * 40 + ".10"), Decimal("1" * 40 + ".11")),
        ("double precision", Decimal("0.30000000000000004"), Decimal("0.31")),
        ("bigint", "0042", 43),
        ("char(5)", "ab", "abc"),
        ("text", 12, 13),
        ("boolean", True, False),
        ("timestamp(3)", "2024-01-01T10:00:00.9996Z", "2024-01-01T10:00:00.5Z"),
        ("timestamptz", "2024-01-01T10:00:00+0530", "2024-01-01T10:00:00Z"),
        ("time", "10:00:00.25", "10:00:01"),
        ("date", "2024-01-01T00:00:00Z", "2024-01-02"),
    ],
)
def test_a_key_is_found_as_postgres_stores_it(postgres, connection, type_name, stored, absent):
    postgres.query(f"CREATE TABLE t (id {type_name}); INSERT INTO t VALUES (%s)", [str(stored)])
    database = Postgres(connection, 60)
    columns = database.columns(TABLE)
    for lookup in (database.find, database.scan_for):
        speller = Speller(columns, dt.timezone.utc, is_untyped=False)
        assert speller.missing([[stored], [absent]], partial(lookup, TABLE, columns)) == [[absent]]
        assert speller.unreadable == 0


@pytest.mark.slow
def test_the_plain_sql_for_redshift_and_snowflake_finds_keys(postgres, connection):
    postgres.query("""CREATE TABLE t (a int, "b%" text); INSERT INTO t VALUES (1, 'x'), (2, 'y')""")
    database = DbApi(connection, "redshift")
    columns = sorted(database.columns(TABLE), key=lambda column: column.name)
    lookup = partial(database.find, TABLE, columns)
    assert Speller(columns, None, False).missing([[1, "x"], [1, "y"]], lookup) == [[1, "y"]]
    assert (database.count(TABLE), database.count(TABLE, 1)) == (2, 1)
    assert database.columns(TABLE._replace(name="none")) == []


def test_a_collation_that_ignores_case_raises_no_alarm():
    speller = Speller([Column.of("id", "NVARCHAR(50)")], None, is_untyped=False)
    assert speller.missing([["Ann"], ["Bob"]], lambda _: [["ANN "]]) == [["Bob"]]
