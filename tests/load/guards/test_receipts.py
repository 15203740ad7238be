"""A bookmark holds only while its table has the rows that last moved it: with the real tap."""

import re

import pytest

pytestmark = pytest.mark.slow

# Tables whose rows are named without their keys, since those may be personal or there are none.
COLUMNS = {
    "named": "id text PRIMARY KEY, at timestamptz",
    "named_too": "id text PRIMARY KEY, at timestamptz",
    "named_series": "id text, at timestamptz, PRIMARY KEY (id, at)",
    "keyless": "id int, at timestamptz",
    "pruned": "id int, at timestamptz",
}


def insert(replica, table, first, last):
    """Rows whose times lie an hour apart, and so beyond any lookback."""
    key = "'ann' || n" if table.startswith("named") else "n"
    replica.source.query(
        f"INSERT INTO {table} SELECT {key}, timestamptz '2020-01-01' + n * interval '1 hour' "
        f"FROM generate_series({first}, {last}) AS n"
    )


def load(replica, *tables):
    """Load 100 rows of each table."""
    for table in tables:
        columns = COLUMNS.get(table, "id int PRIMARY KEY, at timestamptz")
        replica.source.query(f"CREATE TABLE {table} ({columns})")
        insert(replica, table, 1, 100)
    replica.replicate("INCREMENTAL", key="at").run()


def erase(replica, table, key):
    replica.source.query(f"DELETE FROM {table} WHERE id = '{key}'")
    replica.sql(f"DELETE FROM raw.{table} WHERE id = '{key}'")


def held(output):
    return sorted(re.findall(r"^  public-(\w+): \S+ (?:lacks|has|is|was|does) ", output, re.M))


def test_erasing_pruning_and_a_new_host_stop_nothing_but_a_backup_and_a_drop_do(replica):
    restored = ["keyless", "named", "named_series", "restored"]
    load(replica, "sound", "listed", "dropped", "pruned", *restored)
    replica.annotate(replica.target, emptied_tables=["raw.list*"])

    replica.sql("DELETE FROM raw.sound WHERE id <= 90; DELETE FROM raw.listed")
    insert(replica, "sound", 101, 101)
    for table in restored:
        insert(replica, table, 101, 103)
    replica.run()
    assert b"ann10" not in (replica.root / ".meltano/meltano.db").read_bytes()

    for table, key in {"sound": 101, "named": "ann103", "keyless": 103}.items():
        erase(replica, table, key)
    insert(replica, "sound", 102, 102)
    insert(replica, "keyless", 104, 104)
    replica.sql("DELETE FROM raw.pruned WHERE id <= 90")
    replica.source.query("DELETE FROM pruned")
    replica.run()  # It sends the newest row of `restored` again, which changes no receipt.

    replica.config["host"] = "localhost"
    assert "resync" not in replica.run()

    erase(replica, "sound", 102)
    insert(replica, "sound", 103, 103)
    replica.sql("DELETE FROM raw.listed; DROP TABLE raw.dropped")
    for table in restored:
        replica.sql(f"DELETE FROM raw.{table} WHERE id::text ~ '10[1-4]'")
        insert(replica, table, 105, 105)
    output = replica.run(ok=False)

    assert "Error: [rows-gone]" in output
    assert held(output) == ["dropped", *restored]
    assert (replica.count("restored"), replica.count("sound")) == (100, 11)


def test_neither_a_run_that_could_not_look_nor_its_own_rows_hide_a_truncation(replica):
    earlier, meanwhile = ["earlier", "named"], ["meanwhile", "named_too"]
    load(replica, *earlier, *meanwhile)
    for table in earlier:
        replica.sql(f"TRUNCATE raw.{table}")
        insert(replica, table, 101, 101)
    replica.annotate(replica.target, look_seconds=0)
    replica.run()
    assert replica.count("earlier") == 2

    replica.annotate(replica.target)
    for table in meanwhile:
        replica.sql(
            f"CREATE FUNCTION wipe_{table}() RETURNS trigger LANGUAGE plpgsql AS "
            f"$$BEGIN DELETE FROM raw.{table} WHERE id::text !~ '10[0-5]'; RETURN NULL; END$$; "
            f"CREATE TRIGGER wipe BEFORE INSERT ON raw.{table} EXECUTE FUNCTION wipe_{table}()"
        )
        insert(replica, table, 101, 105)
    output = replica.run(ok=False)
    assert "meanwhile was emptied during this load" in output
    assert held(output) == held(replica.run(ok=False)) == sorted(earlier + meanwhile)


def test_a_stream_with_a_version_keeps_its_receipt_over_a_quiet_run(mysql_replica):
    replica = mysql_replica.replicate("INCREMENTAL", key="id")
    replica.source.query("CREATE TABLE users (id int PRIMARY KEY)")
    replica.source.query("INSERT INTO users SELECT seq FROM seq_1_to_50")
    for _ in range(2):
        replica.run()
    erase(replica, "users", 50)
    replica.run()
    replica.sql("DELETE FROM raw.users WHERE id > 10")
    assert "lacks 20 of the 20 rows" in replica.run(ok=False)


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
