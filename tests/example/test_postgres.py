"""example/postgres, on the server that its own script starts."""

import signal
import socket
import subprocess
import sys
from decimal import Decimal

import pytest
from dotenv import dotenv_values

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import failure, materialize, materialized, rows, run_job
from tests.support.dbt import checked, parents
from tests.support.environment import free_port
from tests.support.examples import Example
from tests.support.postgres import Database

pytestmark = pytest.mark.slow

PAIR = "target-postgres/tap-postgres"
COLUMNS = {"customers": "id, name, plan", "orders": "id, customer_id, amount, note, ordered_on"}


@pytest.fixture
def served(tmp_path, tmp_path_factory, postgres_server):
    """`postgres_server` skips the test where PostgreSQL is not installed."""
    example = Example(tmp_path / "example", tmp_path_factory, "example/postgres")
    port = free_port()
    command = [sys.executable, example.root / "server.py", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("Ready")
            password = dotenv_values(example.root / ".env")["TAP_POSTGRES_PASSWORD"]
            names = ("shop", "warehouse")
            yield example, *(Database("127.0.0.1", port, "shop", password, n) for n in names)
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()
    assert server.returncode == 0
    assert not (example.root / ".env").exists()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def assert_replicated(shop, warehouse):
    for table, columns in COLUMNS.items():
        sql = f"select {columns}, extract(epoch from updated_at) from {{}}.{table} order by id"
        assert warehouse.query(sql.format("raw")) == shop.query(sql.format("public"))


def test_changes_are_replicated_by_key_and_dbt_builds_on_them(served):
    example, shop, warehouse = served
    example.write(
        "transform/models/shares.sql",
        "select 1 / (count(*) - 9) as share from {{ source('shop', 'orders') }}",
    )
    example.write(
        "transform/tests/no_free_orders.sql",
        "select * from {{ ref('daily_revenue') }} where revenue = 0",
    )
    example.cli("prepare")
    defs = build_meltano_definitions(example.root)
    assert parents(defs, "customer_history") == {f"{PAIR}/public-customers"}
    assert parents(defs, "revenue_by_plan") == {"customer_history", f"{PAIR}/public-orders"}

    first = run_job(defs, "replicate_shop")
    assert rows(first) == {"public-customers": 5, "public-orders": 8}
    assert {"customer_history", "daily_revenue", "revenue_by_plan"} < set(materialized(first))
    assert checked(first)[f"{PAIR}/public-orders:source_unique_shop_orders_id"].passed
    assert_replicated(shop, warehouse)

    # A ninth order, which is free, breaks the model and fails the test that were added above.
    shop.query("update customers set plan = 'trade' where id = 1")
    shop.query("insert into orders (id, customer_id, amount) values (9, 1, 0)")
    streams = [[*PAIR.split("/"), f"public-{table}"] for table in COLUMNS]
    second = materialize(defs, [*streams, "customer_history", "daily_revenue", "shares"], ok=False)

    # The row at each bookmark is sent again.
    assert rows(second) == {"public-customers": 2, "public-orders": 2}
    assert_replicated(shop, warehouse)
    models = {key for key in materialized(second) if "/" not in key}
    assert models == {"customer_history", "daily_revenue"}
    assert "division by zero" in failure(second)
    assert "Got 1 result" in checked(second)["daily_revenue:no_free_orders"].description
    history = "select plan from analytics.customer_history where id = 1 order by dbt_valid_from"
    assert warehouse.query(history) == [("basic",), ("trade",)]
    not_selected = "select revenue from analytics.revenue_by_plan where plan = 'trade'"
    assert warehouse.query(not_selected) == [(Decimal("295.72"),)]
