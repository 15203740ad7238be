"""The published loaders for Snowflake and BigQuery, each on an emulator."""

import json

import pytest

from tests.support.marks import further
from tests.support.warehouses import Warehouse

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cloud-warehouses")]

COLUMNS = {
    "id": {"type": "integer"},
    "Region": {"type": "string"},
    "total": {"type": ["number", "null"]},
    "paid": {"type": ["boolean", "null"]},
    "made_at": {"type": ["string", "null"], "format": "date-time"},
}
OBJECT = {"type": ["object", "null"], "properties": {"size": {"type": "integer"}}}


def on(*kinds):
    return pytest.mark.parametrize("cloud", kinds, indirect=True)


def orders(cloud, *notes):
    """A stream with a key of two columns, and a row for each note."""
    values = {"total": 0.1, "paid": False, "made_at": "2024-05-01T10:00:00+00:00"}
    rows = [
        {"id": n // 2, "Region": ["é 100%", "it's"][n % 2], "note": note, **values}
        for n, note in enumerate(notes)
    ]
    columns = dict(COLUMNS)
    if "denormalized" not in cloud.config:  # bqemulator takes no column of the type RECORD.
        columns["extra"], rows[0]["extra"] = OBJECT, {"size": 1}
    return {"columns": columns, "keys": ["id", "Region"], "rows": rows}


@on("snowflake", "bigquery", further("pipelinewise-snowflake"), further("bigquery-json"))
def test_a_lost_row_and_a_dropped_table_are_found_and_mended(cloud):
    cloud.config["primary_key_required"] = False
    events = {"keys": [], "rows": 2}
    cloud.source(users=3, orders=orders(cloud, "a", None), events=events)
    assert "Not verified" not in cloud.run()

    cloud.source(users=4, orders=orders(cloud, "a", None, "lost", "d"), events=events | {"rows": 3})
    cloud.env["EMULATOR_LOSES"] = "lost"
    said = cloud.run(ok=False)
    assert "orders: 1 of 2 keys is missing" in said
    assert "raw.users (4 rows" in said.lower()
    assert cloud.offsets() == {"users": 4, "orders": 2, "events": 3}

    del cloud.env["EMULATOR_LOSES"]
    cloud.sql("DROP TABLE raw.orders")
    assert "raw.orders does not exist" in cloud.run(ok=False).lower()
    cloud.cli("resync", "tap-shop", cloud.name, "orders")
    assert cloud.count("orders") == 4

    cloud.source(
        users=5, orders=orders(cloud, "changed", None, "lost", "d"), events=events | {"rows": 3}
    )
    cloud.sql("DELETE FROM raw.users WHERE true")
    if (
        "dataset" in cloud.config and "upsert" not in cloud.config
    ):  # It appends, so takes no repair.
        found = cloud.verify(ok=False)
        assert (found["users"]["missing"], found["orders"]["different_columns"]) == (5, {"note": 1})
    else:
        repaired = {name: each["repaired"] for name, each in cloud.verify("--repair").items()}
        assert (repaired, cloud.count("users")) == ({"users": 5, "orders": 1, "events": 0}, 5)


@on("snowflake")
@pytest.mark.long
def test_a_look_at_snowflake_has_one_login_and_no_statement_for_a_quiet_stream(cloud):
    streams = {f"table{number}": 3 for number in range(7)}
    cloud.source(streams)
    cloud.run()
    cloud.forget_calls()
    cloud.source(streams, table0=4)
    assert "Not verified" not in cloud.run()

    statements = cloud.calls("statement", "look")
    assert len(cloud.calls("login", "look")) == 1
    assert sum("TABLE6" in each for each in statements) == 2  # With all others, before and after.
    assert len(statements) <= 12  # Half of them are those with which the loader's code connects.

    cloud.sql("DELETE FROM raw.table6")
    cloud.sql("INSERT INTO raw.table6 (id) VALUES (7), (8), (9)")
    assert "TABLE6 lacks 3 of the 3 rows" in cloud.run(ok=False)
    cloud.verify("table6", "--repair", "--deleted=remove", "--force")
    assert cloud.sql("SELECT id::TEXT FROM raw.table6 ORDER BY id") == [("1",), ("2",), ("3",)]


@on("bigquery-json")
def test_rows_in_a_streaming_buffer_raise_no_alarm(cloud):
    cloud.env |= {"EMULATOR_BUFFERS": "1", "EMULATOR_LOSES": "late"}
    cloud.source(users=3, orders=orders(cloud, "a", "late"))
    said = cloud.run()
    assert "raw.users (3 rows" in said
    assert "raw.orders, but they may still be in its streaming buffer" in said
    assert "is empty" not in cloud.run()


@on("bigquery-json")
def test_a_look_that_would_bill_too_much_leaves_the_load_unverified(cloud):
    cloud.env["EMULATOR_BILLS"] = str(2 * 10**9)
    assert "would bill over 1,000,000,000 bytes, the loader's `look_bytes`" in cloud.run()
    cloud.annotate(cloud.target, look_bytes=10**10)
    cloud.source(users=4, orders=5)
    cloud.forget_calls()
    assert "Not verified" not in cloud.run()
    reads = [each for each in cloud.calls("statement", "look") if "count(*)" not in each]
    assert reads
    assert all("_sdc_batched_at >=" in each for each in reads)


@on("bigquery")
def test_a_state_counts_only_once_bigquerys_loader_has_merged_its_rows(cloud):
    cloud.env["EMULATOR_FAILS_MERGE"] = "1"
    with cloud.save().started("run", "tap-shop", cloud.name) as run:
        assert run.wait() == 1
    said = "\n".join(cloud.lines("output.txt"))
    assert "Emitting completed target state" in said
    assert (cloud.count("users"), cloud.offsets()) == (0, {})

    del cloud.env["EMULATOR_FAILS_MERGE"]
    cloud.tap["config"]["fail_after"] = "orders"
    # Switches that are given as text mean to it what they say.
    cloud.config |= {"overwrite": "false", "upsert": json.dumps(["*", "!orders"])}
    cloud.forget_calls()
    cloud.run(ok=False)
    assert (cloud.count("users"), cloud.offsets()) == (3, {"users": 3, "orders": 5})
    [written] = cloud.calls("statement", "loader")
    assert f"MERGE `{cloud.config['project']}.raw.users`" in written


REDSHIFT = """#!/usr/bin/env python
import json, sys
import target_redshift

if __name__ == "__main__":  # It would load through S3, so the test puts the rows in.
    for message in map(json.loads, sys.stdin):
        if message["type"] == "STATE":
            print(json.dumps(message["value"]))
"""


def test_redshifts_tables_are_found_and_a_miss_where_we_never_ran_fails_no_load(request, postgres):
    """PostgreSQL stands in for Redshift, which keeps even quoted names in lower case."""
    config = {key: getattr(postgres, key) for key in ("host", "port", "user", "password")}
    config |= {"dbname": postgres.name, "default_target_schema": "RAW"}
    pip_url = (
        "--no-deps pipelinewise-target-redshift==1.6.0 pipelinewise-singer-python==1.3.0 "
        "psycopg2-binary inflection joblib==1.4.2 backoff==1.10.0 ciso8601 pytz python-dateutil "
        "simplejson six jsonschema==3.2.0 attrs pyrsistent setuptools "
        "boto3 botocore jmespath s3transfer urllib3"
    )
    redshift = Warehouse(request, "target-redshift", pip_url, config)
    redshift.write("bin/target", REDSHIFT)
    redshift.target["executable"] = "bin/target"
    postgres.query(
        "CREATE SCHEMA raw; CREATE TABLE raw.users (id int, note text); "
        "INSERT INTO raw.users VALUES (1), (2), (3); CREATE TABLE raw.orders AS TABLE raw.users"
    )
    said = redshift.run()
    assert "raw.users (3 rows" in said
    assert "raw.orders, but no test of ours has run against redshift" in said
