"""The example, on the published plugins: CSV files, a mapper, DuckDB and dbt."""

import csv
import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from decimal import Decimal

import dagster as dg
import duckdb
import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import materialize, materialized, rows, run_job
from tests.support.dbt import checked, parents
from tests.support.environment import REPOSITORY, meltano

pytestmark = pytest.mark.slow

STREAMS = ("customers", "products", "orders")
MODELS = {"countries", "stg_customers", "stg_products", "stg_orders", "customer_revenue"}
PAIR = "target-duckdb/tap-spreadsheets"


def in_file(example, stream):
    with (example.root / f"data/{stream}.csv").open(encoding="utf-8", newline="") as file:
        return [{name: text or None for name, text in row.items()} for row in csv.DictReader(file)]


def in_warehouse(example, sql):
    with duckdb.connect(example.root / "output/dev.duckdb", read_only=True) as connection:
        cursor = connection.execute(sql)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def append(example, stream, line):
    with (example.root / f"data/{stream}.csv").open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def assert_loaded_exactly(example):
    emails = []
    for stream in STREAMS:
        expected = in_file(example, stream)
        for row in expected if stream == "customers" else ():
            emails.append(email := row.pop("email"))
            row["email_hash"] = email and hashlib.sha256(email.encode()).hexdigest()
        loaded = in_warehouse(example, f"from raw.{stream} order by id::integer")
        assert [{k: v for k, v in row.items() if k[0] != "_"} for row in loaded] == expected

    kept = [*example.root.glob("output/*"), *example.root.glob(".meltano/logs/**/*.log")]
    tables = in_warehouse(example, "select table_schema, table_name from information_schema.tables")
    values = [in_warehouse(example, "from {table_schema}.{table_name}".format(**t)) for t in tables]
    everything = (
        b"".join(path.read_bytes() for path in kept if path.is_file()) + str(values).encode()
    )
    assert [email for email in filter(None, emails) if email.encode() in everything] == []


def assert_revenue_adds_up(example):
    prices = {row["id"]: Decimal(row["price"]) for row in in_file(example, "products")}
    revenue = Counter({int(row["id"]): 0 for row in in_file(example, "customers")})
    for order in in_file(example, "orders"):
        if order["status"] != "returned":
            paid = int(order["quantity"]) * prices[order["product_id"]]
            revenue[int(order["customer_id"])] += paid - Decimal(order["discount"] or 0)
    mart = in_warehouse(example, "from customer_revenue")
    assert {row["customer_id"]: row["revenue"] for row in mart} == dict(revenue)


def materialize_with_plain_dagster(example, home):
    """Return the keys that it materialized."""
    home.mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    command = ["asset", "materialize", "-f", REPOSITORY / "definitions.py", "--select", "*"]
    result = subprocess.run(
        [sys.executable, "-m", "dagster", *command],
        cwd=home,
        env={**os.environ, "MELTANO_PROJECT_ROOT": str(example.root), "DAGSTER_HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    with dg.DagsterInstance.from_config(str(home)) as instance:
        return {key.to_user_string() for key in instance.get_asset_keys()}


def test_every_value_arrives_and_only_changed_files_are_sent_again(example, tmp_path):
    example.cli("prepare")
    defs = build_meltano_definitions(example.root)
    assert parents(defs, "customer_revenue") == MODELS - {"customer_revenue"}
    assert all(parents(defs, f"stg_{stream}") == {f"{PAIR}/{stream}"} for stream in STREAMS)

    keys = materialize_with_plain_dagster(example, tmp_path / "home")
    assert keys == MODELS | {f"{PAIR}/{stream}" for stream in STREAMS}
    assert_loaded_exactly(example)
    assert_revenue_adds_up(example)
    assert "needs attention" not in example.cli("status").stdout

    append(example, "customers", '11,"Ōta, ""Ken""",ken.ota@example.com,大阪,00501,JP,2024-07-04')
    append(example, "orders", '21,11,6,7,0.01,placed,2024-07-04 10:00:00,"Two\nlines"')
    result = materialize(defs)
    assert rows(result) == {"customers": 11, "products": 0, "orders": 21}
    assert set(materialized(result)) > MODELS
    checks = defs.resolve_asset_graph().asset_check_keys
    of_verify = [key for key in checks if key.name == "matches_source"]
    assert (len(of_verify), len(checked(result))) == (len(STREAMS), len(checks) - len(STREAMS))
    assert all(check.passed for check in checked(result).values())
    assert_loaded_exactly(example)
    assert_revenue_adds_up(example)

    unchanged = run_job(defs, "tap_spreadsheets_to_target_duckdb")
    assert rows(unchanged) == dict.fromkeys(STREAMS, 0)


@pytest.mark.long
def test_an_unprepared_copy_runs_and_meltano_resumes_from_its_state(example, tmp_path):
    peer = meltano()
    assert {PAIR, "dbt-duckdb"} <= materialize_with_plain_dagster(example, tmp_path / "home")
    assert_loaded_exactly(example)
    assert_revenue_adds_up(example)

    # A stream that is sent again would overwrite this.
    with duckdb.connect(example.root / "output/dev.duckdb") as connection:
        connection.execute("update raw.products set category = 'untouched'")
    append(example, "orders", "21,10,7,1,,placed,2024-07-04 10:00:00,")
    result = subprocess.run(
        [peer, "run", "refresh-shop"], cwd=example.root, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert in_warehouse(example, "select distinct category from raw.products") == [
        {"category": "untouched"}
    ]
    assert_revenue_adds_up(example)


def test_a_deleted_warehouse_stops_the_job_until_its_streams_are_resynced(example):
    load = ("run", "tap-spreadsheets", "hash-emails", "target-duckdb")
    example.cli(*load)
    (example.root / "output/dev.duckdb").unlink()

    refusal = example.cli("run", "refresh-shop", ok=False).stderr

    assert all(f"dev.raw.{stream} does not exist" in refusal for stream in STREAMS)
    example.cli(*shlex.split(re.search("`meltano-dagster (.*?)`", refusal)[1]))
    assert_loaded_exactly(example)
    example.cli("verify", "tap-spreadsheets", "target-duckdb")


def test_without_its_pin_of_duckdb_the_loader_loses_rows_and_is_named(example):
    [loader] = example.document["plugins"]["loaders"]
    # Under another name, as the pinned one is shared with other tests.
    loader.update(
        name="target-unpinned", executable="target-duckdb", pip_url="target-duckdb==0.8.0"
    )
    example.save()

    output = example.cli("run", "tap-spreadsheets", "hash-emails", loader["name"], ok=False).stderr

    assert "loader 'target-unpinned' did not store all the rows" in output
    assert "customers: 1 of 10 keys is missing from dev.raw.customers" in output
    assert "duckdb==1.2.2" in output
    state = example.cli("state", "get", "dev:tap-spreadsheets-to-target-unpinned").stdout
    assert "customers" not in state
