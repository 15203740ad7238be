"""A bookmark holds only while its table has the rows that last moved it: with the real tap."""

import re

import pytest

pytestmark = pytest.mark.slow


def insert(replica, first, last, table="users", key="n"):
    """Rows whose times lie an hour apart, and so beyond any lookback."""
    replica.source.query(
        f"INSERT INTO {table} SELECT {key}, timestamptz '2020-01-01' + n * interval '1 hour' "
        f"FROM generate_series({first}, {last}) AS n"
    )


@pytest.fixture
def loaded(replica):
    """`users` with 100 rows and `logs` with 3, loaded once."""
    for table, rows in {"users": 100, "logs": 3}.items():
        replica.source.query(f"CREATE TABLE {table} (id int PRIMARY KEY, at timestamptz)")
        insert(replica, 1, rows, table)
    replica.replicate("INCREMENTAL", key="at").run()
    return replica


def held(output):
    return re.findall(r"^  public-(\w+): \S+ (?:lacks|has|is|was|does) ", output, re.MULTILINE)


def test_a_restored_backup_holds_its_stream_back_however_few_rows_it_lacks(loaded):
    insert(loaded, 101, 103)
    loaded.run()
    loaded.run()  # A quiet run, which sends the newest row again, changes no receipt.
    loaded.sql("DELETE FROM raw.users WHERE id > 100")
    insert(loaded, 104, 104)
    insert(loaded, 4, 4, "logs")

    output = loaded.run(ok=False)

    assert "Error: [rows-gone]" in output
    assert held(output) == ["users"]
    assert (loaded.count("users"), loaded.count("logs")) == (100, 4)


def test_an_erased_row_pruned_rows_and_a_new_host_stop_nothing(loaded):
    loaded.sql("DELETE FROM raw.users WHERE id <= 90")
    insert(loaded, 101, 101)
    loaded.run()
    for database, table in ((loaded.source.query, "users"), (loaded.sql, "raw.users")):
        database(f"DELETE FROM {table} WHERE id = 101")
    loaded.run()
    loaded.config["host"] = "localhost"
    output = loaded.run()
    assert "resync" not in output
    assert loaded.count("users") == 10


def test_a_table_that_is_pruned_until_it_is_empty_can_be_listed_and_hides_no_other(loaded):
    loaded.sql("DELETE FROM raw.logs")
    loaded.annotate(loaded.target, emptied_tables=["raw.log*"])
    loaded.run()
    loaded.sql("DELETE FROM raw.logs; DROP TABLE raw.users")
    assert held(loaded.run(ok=False)) == ["users"]


def test_a_run_that_could_not_look_does_not_hide_a_truncation(loaded):
    loaded.sql("TRUNCATE raw.users")
    insert(loaded, 101, 101)
    loaded.annotate(loaded.target, look_seconds=0)
    loaded.run()
    assert loaded.count("users") == 2
    loaded.annotate(loaded.target)
    assert held(loaded.run(ok=False)) == ["users"]


def test_a_truncation_while_the_tap_reads_fails_that_run_and_the_next(loaded):
    loaded.sql(
        "CREATE FUNCTION wipe() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN DELETE FROM raw.users WHERE id < 100; RETURN NULL; END'; "
        "CREATE TRIGGER wipe BEFORE INSERT ON raw.users EXECUTE FUNCTION wipe()"
    )
    insert(loaded, 101, 105)
    assert "users was emptied during this load" in loaded.run(ok=False)
    assert held(loaded.run(ok=False)) == ["users"]


def test_a_rollback_after_a_failed_refresh_finds_that_the_rows_are_gone(warehouse):
    warehouse.source(users=100)
    warehouse.run()
    warehouse.sql("DROP TABLE raw.users")
    warehouse.source(users=10)
    warehouse.tap["config"]["fail_after"] = "users"
    warehouse.run("--full-refresh", ok=False)
    while warehouse.offsets() != {"users": 100}:
        warehouse.inline("state", "rollback", "--force", warehouse.state_id)
    warehouse.source(users=101)
    del warehouse.tap["config"]["fail_after"]
    assert "users: dev.raw.users lacks 20 of the 20 rows" in warehouse.run(ok=False)


def test_a_backup_from_before_a_refresh_of_a_small_table_is_noticed(warehouse):
    warehouse.source(users=5)
    warehouse.run()
    warehouse.source(users=8)
    warehouse.run("--full-refresh")
    warehouse.sql("DELETE FROM raw.users WHERE id > 5")
    assert "users: dev.raw.users lacks 3 of the 3 rows" in warehouse.run(ok=False)


def test_a_stream_whose_keys_are_not_stored_is_checked_by_its_replication_key(replica):
    replica.source.query("CREATE TABLE users (id text PRIMARY KEY, at timestamptz)")
    insert(replica, 1, 30, key="'ann' || n")
    replica.replicate("INCREMENTAL", key="at").run()
    insert(replica, 31, 35, key="'ann' || n")
    replica.run()
    assert b"ann3" not in (replica.root / ".meltano/meltano.db").read_bytes()
    replica.sql("DELETE FROM raw.users WHERE id IN ('ann1', 'ann35')")
    replica.run("--no-state-update")
    replica.sql("DELETE FROM raw.users WHERE id ~ '3[1-5]'")
    assert held(replica.run(ok=False)) == ["users"]


def test_a_stream_with_no_key_is_not_resynced_into_its_rows(warehouse):
    warehouse.config["primary_key_required"] = False
    warehouse.source(events={"keys": [], "rows": 3})
    warehouse.run()
    resync = ("resync", "tap-shop", warehouse.name, "events")
    assert "[would-double]" in warehouse.cli(*resync, ok=False).stderr
    warehouse.sql("DELETE FROM raw.events")
    warehouse.cli(*resync)
    assert warehouse.count("events") == 3


def test_a_file_that_the_loader_replaces_is_sent_every_row(warehouse):
    warehouse.name = "target-csv"
    warehouse.target.update(
        name="target-csv", pip_url="meltanolabs-target-csv==0.5.0", config={"output_path": "out"}
    )
    for rows in (3, 5):
        warehouse.source(users=rows)
        warehouse.run()
        assert len(warehouse.lines("out/users.csv")) == 1 + rows

    (warehouse.root / "out/users.csv").unlink()
    warehouse.run()
    assert len(warehouse.lines("out/users.csv")) == 1 + 5

    warehouse.annotate(warehouse.target, emptied_tables=True)
    warehouse.source(users=6)
    warehouse.run()
    assert len(warehouse.lines("out/users.csv")) == 1 + 1
