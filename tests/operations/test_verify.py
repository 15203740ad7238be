"""`verify` compares the keys of the source with those at the destination."""

import contextlib
import time

import psutil
import pytest

pytestmark = pytest.mark.slow


def counts(compared):
    names = ("at_source", "at_destination", "missing", "deleted")
    return {stream: tuple(each[name] for name in names) for stream, each in compared.items()}


@pytest.mark.parametrize("warehouse", ["duckdb", "sqlite", "pipelinewise"], indirect=True)
def test_it_finds_what_is_missing_and_what_was_deleted_and_changes_nothing(warehouse):
    warehouse.config["primary_key_required"] = False
    warehouse.source(users=990, orders=5, events={"keys": [], "rows": 3})
    warehouse.run()
    warehouse.sql(f"DELETE FROM {warehouse.schema}users WHERE id = 7")
    warehouse.source(users=900, orders=5, events={"keys": [], "rows": 4}, new=2)

    compared = warehouse.verify(ok=False)

    assert counts(compared) == {
        "users": (900, 989, 1, 90),
        "orders": (5, 5, 0, 0),
        "events": (4, 3, 1, 0),
        "new": (2, 0, 2, 0),
    }
    assert compared["users"]["missing_keys"] == [["7"]]
    assert warehouse.tap_calls()[-1] == {"state": {}}
    assert warehouse.offsets() == {"users": 990, "orders": 5, "events": 3}
    assert warehouse.count("users") == 989


def test_it_prints_a_table_and_the_remedy(warehouse):
    warehouse.run()
    warehouse.source(users=4, orders=5)
    result = warehouse.cli("verify", "tap-shop", warehouse.name, ok=False)
    assert result.returncode == 1
    assert result.stdout.splitlines()[1].split() == ["users", "dev.raw.users", "4", "3", "1", "0"]
    assert "Missing from dev.raw.users: 4" in result.stdout
    assert "resync tap-shop target-duckdb users`" in result.stderr
    assert list(warehouse.verify("orders")) == ["orders"]


def test_shared_tables_shorter_names_and_rows_marked_as_deleted_show_no_difference(warehouse):
    warehouse.config["add_metadata_columns"] = True
    warehouse.annotate(warehouse.tap, shared_tables=["users", "raw.ord*"])
    streams = {
        **{f"eu-{table}": 2 for table in ("users", "orders")},
        **{f"us-{table}": {"rows": [{"id": 9}]} for table in ("users", "orders")},
        "public-items": {"rows": 2, "id": "db-public-items", "listed_as": "items"},
    }
    marked = {"rows": [{"id": 1}, {"id": 2, "_sdc_deleted_at": "2024-01-01"}]}
    warehouse.source(streams, marked=marked)
    assert "dev.raw.items (2 rows" in warehouse.run()
    warehouse.source(streams, marked=1)

    assert counts(warehouse.verify("us-users", "db-public-items", "marked")) == {
        "eu-users, us-users": (3, 3, 0, 0),
        "db-public-items": (2, 2, 0, 0),
        "marked": (1, 1, 0, 0),
    }


@pytest.mark.parametrize(
    ("streams", "said"),
    [([], "log-based streams of the extractor 'tap-shop' (orders)"), (["user"], "mean 'users'")],
)
def test_what_it_refuses_is_not_read(warehouse, streams, said):
    warehouse.source(users=3, orders={"rows": 5, "method": "LOG_BASED"})
    result = warehouse.save().cli("verify", "tap-shop", warehouse.name, *streams, ok=False)
    assert said in result.stderr
    assert warehouse.tap_calls() == []


def test_it_refuses_a_loader_that_cannot_be_looked_into(project):
    result = project.cli("verify", "tap-shop", "target-files", ok=False)
    assert "cannot be compared, because the loader is not one" in result.stderr
    assert project.tap_calls() == []


def test_a_million_rows_take_under_150_mb_in_all_of_its_processes_together(warehouse):
    warehouse.source(users=1)
    warehouse.run()
    warehouse.sql("INSERT INTO raw.users (id) FROM range(3, 1000002)")
    warehouse.source(users=1_000_000)
    peak = 0
    with warehouse.started("verify", "tap-shop", warehouse.name) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [top := psutil.Process(process.pid), *top.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.1)
    assert "dev.raw.users 1,000,000 1,000,000 1 1" in " ".join(
        " ".join(warehouse.lines("output.txt")).split()
    )
    assert 20e6 < peak < 150e6


def test_it_looks_where_the_env_of_the_pairs_job_loads(warehouse):
    env = {"LOADER_DEFAULT_TARGET_SCHEMA": "eu"}
    warehouse.save(jobs=[{"name": "eu", "tasks": [f"tap-shop {warehouse.name}"], "env": env}])
    warehouse.cli("run", "eu")
    assert counts(warehouse.verify("users")) == {"users": (3, 3, 0, 0)}
