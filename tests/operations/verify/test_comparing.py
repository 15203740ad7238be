"""`verify` compares the rows of the source with those at the destination."""

import contextlib
import re
import time

import psutil
import pytest

from tests.support.loading import load
from tests.support.marks import further
from tests.support.project import wait_until

pytestmark = pytest.mark.slow


def counts(compared):
    names = ("at_source", "at_destination", "missing", "deleted")
    return {stream: tuple(each[name] for name in names) for stream, each in compared.items()}


@pytest.mark.parametrize("warehouse", ["duckdb", further("sqlite"), "pipelinewise"], indirect=True)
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
    assert result.stdout.splitlines()[1].split() == ["users", "dev.raw.users", *"431000"]
    assert "Missing from dev.raw.users: 4" in result.stdout
    assert "verify tap-shop target-duckdb users --repair`" in result.stderr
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


def test_a_stream_that_is_not_there_is_refused_before_anything_is_read(warehouse):
    result = warehouse.save().cli("verify", "tap-shop", warehouse.name, "user", ok=False)
    assert "mean 'users'" in result.stderr
    assert warehouse.tap_calls() == []


def test_it_refuses_a_loader_that_cannot_be_looked_into(project):
    result = project.cli("verify", "tap-shop", "target-files", ok=False)
    assert "cannot be compared, because the loader is not one" in result.stderr
    assert project.tap_calls() == []


@pytest.mark.long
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
    assert "dev.raw.users 1,000,000 1,000,000 1 0 0 1" in " ".join(
        " ".join(warehouse.lines("output.txt")).split()
    )
    assert 20e6 < peak < 150e6


def test_it_looks_where_the_env_of_the_pairs_job_loads(warehouse):
    env = {"LOADER_DEFAULT_TARGET_SCHEMA": "eu"}
    warehouse.save(jobs=[{"name": "eu", "tasks": [f"tap-shop {warehouse.name}"], "env": env}])
    warehouse.cli("run", "eu")
    assert counts(warehouse.verify("users")) == {"users": (3, 3, 0, 0)}


@pytest.mark.parametrize("replica", ["duckdb"], indirect=True)
def test_a_stale_row_differs_unless_its_replication_key_shows_a_later_change(replica):
    replica.source.query(
        "CREATE TABLE users (id int PRIMARY KEY, name text, updated_at timestamptz); "
        "INSERT INTO users SELECT n, 'old', '2024-01-01Z'::timestamptz + n * interval '1 day' "
        "FROM generate_series(1, 4) AS n"
    )
    replica.replicate("INCREMENTAL", key="updated_at").run()
    replica.source.query(
        "UPDATE users SET name = 'new', updated_at = '2024-01-05 00:00:00.001Z' WHERE id = 1; "
        "INSERT INTO users VALUES (5, 'new', now())"
    )
    replica.source.query("UPDATE users SET name = 'stale' WHERE id IN (2, 4)")
    result = replica.cli("verify", *replica.pair, ok=False)

    assert re.search(r"Different in \S+users \(name\): 2, 4", result.stdout)
    assert "stale" not in result.stdout + result.stderr
    assert f"verify {' '.join(replica.pair)} public-users --repair`" in result.stderr
    mended = replica.verify("--repair")["public-users"]
    assert (mended["repaired"], mended["pending"]) == (2, 2)
    names = [name for (name,) in replica.sql("SELECT name FROM raw.users ORDER BY id")]
    assert names == ["old", "stale", "old", "stale"]


@pytest.mark.parametrize("replica", ["postgres", further("duckdb")], indirect=True)
def test_the_types_of_postgres_raise_no_alarm(replica):
    replica.config["primary_key_required"] = False
    replica.source.query(
        r"""
        CREATE TYPE mood AS ENUM ('glad');
        CREATE TABLE things (
            id int PRIMARY KEY, a numeric(20, 4), b float8, c real, d text, e char(3), f bool,
            g uuid, h mood, i date, j time, k timestamp, l timestamptz, m jsonb, n json, o int[],
            p text[], q bytea, r inet, s numeric[], t timestamp[]);
        INSERT INTO things (id) VALUES (1);
        INSERT INTO things VALUES
            (2, 1234567890123456.7891, 1, 0.1, '', 'a', false, gen_random_uuid(), 'glad',
             '2024-02-29', '10:00:00.5', '2024-07-01 10:00', now(), '{"a": [1.10, null]}', '["x"]',
             '{1,2}', '{"a,b",""}', '\x00ff', '10.0.0.1', '{1.50}', '{2024-01-01}'),
            (3, 'NaN', 'infinity', 1e30, E'a\n"b"\\', '', true, NULL, NULL, 'infinity', '00:00',
             'infinity', '0001-01-02Z', 'null', '[]', '{}', '{}', '', NULL, '{}', '{}');
        CREATE TABLE keyless AS SELECT * FROM things;
        """
    )
    altered = ["`a` has values rounded to its type", "`d` has NULL for empty text"]
    if hasattr(replica, "database"):
        replica.sql(f"ALTER DATABASE {replica.database.name} SET timezone = 'Europe/Berlin'")
        altered = ["`k` has times moved to the session's time zone"]
    output = replica.run()
    assert "Not verified" not in output
    assert [each for each in altered if each not in output] == []
    assert counts(replica.verify()) == dict.fromkeys(
        ["public-things", "public-keyless"], (3, 3, 0, 0)
    )


def test_a_log_based_stream_is_read_as_a_table_and_its_slot_is_left_alone(replica):
    replica.source.query(
        "CREATE TABLE users (id int PRIMARY KEY, name text, tags int[]); "
        "INSERT INTO users VALUES (1, 'a', '{1}'), (2, 'b', '{}'), (3, 'c', NULL)"
    )
    replica.capture_changes().run()
    replica.source.query(
        "TRUNCATE users; INSERT INTO users VALUES (1, 'new', '{2}'), (2, 'b', '{}')"
    )
    slots = "SELECT * FROM pg_replication_slots WHERE database = current_database()"
    before = replica.source.query(slots), replica.bookmarks()

    mended = replica.verify("--repair", "--deleted=mark")["public-users"]

    assert (mended["repaired"], mended["marked"]) == (1, 1)
    assert (replica.source.query(slots), replica.bookmarks()) == before


def test_a_stream_from_the_binlog_of_mysql_is_compared(mysql_replica):
    source = mysql_replica.source
    source.query("CREATE TABLE users (id int PRIMARY KEY, name text, at datetime, d decimal(9, 2))")
    source.query("INSERT INTO users VALUES (1, 'a', now(), 1.1), (2, 'b', NULL, NULL)")
    mysql_replica.replicate("LOG_BASED").run()
    mysql_replica.sql("UPDATE raw.users SET name = 'x' WHERE id = 2")
    [found] = mysql_replica.verify(ok=False).values()
    assert (found["different_keys"], found["different_columns"]) == ([["2"]], {"name": 1})


def test_duplicates_in_a_table_with_no_key_are_not_taken_for_deleted_rows(warehouse):
    warehouse.config["primary_key_required"] = False
    rows = [{"id": 1, "note": ""}, {"id": 1, "note": ""}, {"id": 2, "note": "b"}, {"id": 3}]
    warehouse.source(events={"keys": [], "rows": rows})
    warehouse.run()
    warehouse.sql("INSERT INTO raw.events SELECT * FROM raw.events WHERE id < 3")

    found = warehouse.verify(ok=False)["events"]
    assert (found["duplicates"], found["missing"], found["deleted"]) == (3, 0, 0)

    warehouse.sql("UPDATE raw.events SET note = 'x' WHERE id = 3")
    found = warehouse.verify(ok=False)["events"]
    assert (found["duplicates"], found["missing"], found["deleted"]) == (3, 1, 1)


def test_each_table_is_compared_by_the_last_record_of_each_key_whatever_the_others_hold(warehouse):
    gone = {"_sdc_deleted_at": "2024-01-01"}
    filler = [{"id": number} for number in range(10, 9000)]
    first = [{"id": 1, "note": "old"}, {"id": 2, "note": "new"}, {"id": 3}, {"id": 4}]
    last = [
        {"id": 1, "note": "new"},
        {"id": 2, "note": "newer"},
        {"id": 3} | gone,
        {"id": 4} | gone,
    ]
    long = [{"id": number} for number in range(1, 9001)]
    long[4100]["note"] = "x" * 30_000  # DuckDB reads it again for each null after it.
    warehouse.source(nulls=1, users={"rows": [last[0], *first[1:3], *filler]}, long={"rows": long})
    warehouse.run()
    nulls = {"rows": [{"id": 1}, {"id": None}]}
    warehouse.source(nulls=nulls, users={"rows": first + filler + last}, long={"rows": long})

    found = warehouse.verify(ok=False)

    assert "keys are null" in found["nulls"]["reason"]
    keys = [found["users"][f"{kind}_keys"] for kind in ("missing", "different", "deleted")]
    assert keys == [[], [["2"]], [["3"]]]
    assert (counts(found)["long"], found["long"]["different"]) == ((9000, 9000, 0, 0), 0)


def test_a_stream_that_is_loaded_in_windows_is_read_for_just_those(warehouse):
    def day(number):
        return f"2024-03-{number:02}T00:00:00Z"

    backfill = {"cadence": "daily", "start": "2024-03-01", "partitioned": True}
    backfill |= {"start_setting": "since", "end_setting": "until"}
    warehouse.annotate(warehouse.tap, backfill=backfill)
    rows = [{"id": number, "day": day(number)} for number in range(1, 12)]
    warehouse.source(users={"rows": rows})
    for number in (2, 7, 3):
        window = {"since": day(number), "until": day(number + 1)}
        load(warehouse.save(), ["run", "tap-shop", warehouse.name], window=window)

    assert counts(warehouse.verify()) == {"users": (3, 3, 0, 0)}
    assert len(warehouse.tap_calls()) == 3 + 2, "windows that meet are read as one"

    warehouse.sql("UPDATE raw.users SET id = 5 WHERE id = 7")
    left = warehouse.verify("--repair", "--deleted=remove", ok=False)["users"]
    assert (left["repaired"], left["removed"], left["deleted_keys"]) == (1, 0, [["5"]])


@pytest.mark.parametrize("warehouse", ["postgres"], indirect=True)
def test_in_an_hourly_series_the_rows_of_another_zone_do_not_pass_for_the_right_ones(warehouse):
    def series(first, last):
        columns = {"at": {"type": "string", "format": "date-time"}, "hour": {"type": "integer"}}
        rows = [{"at": f"2024-01-01T{n:02}:00:00Z", "hour": n} for n in range(first, last + 1)]
        return {"columns": columns, "keys": ["at"], "rows": rows, "is_whole": True}

    warehouse.sql(f"ALTER DATABASE {warehouse.database.name} SET timezone = 'America/New_York'")
    warehouse.config["use_copy"] = True  # With it, the loader moves no time to that zone.
    warehouse.source(readings=series(0, 20))
    warehouse.run()
    warehouse.source(readings=series(18, 21))
    assert "Not verified" not in warehouse.run()

    warehouse.source(readings=series(6, 23))
    found = warehouse.verify("--deleted=remove", ok=False)["readings"]

    assert (found["missing"], found["different"], found["removed"]) == (2, 0, 6)
    assert warehouse.sql("SELECT min(hour), max(hour) FROM raw.readings") == [(6, 21)]


@pytest.mark.parametrize("warehouse", ["sqlite"], indirect=True)
def test_a_map_of_the_loader_that_fails_does_not_show_the_value(warehouse):
    warehouse.config["stream_maps"] = {"users": {"note": "int(note) % 10"}}
    warehouse.source(users={"rows": [{"id": 1, "note": "17"}]})
    warehouse.run()
    warehouse.source(users={"rows": [{"id": 1, "note": "078-05-1120"}]})
    result = warehouse.cli("verify", "tap-shop", warehouse.name, ok=False)
    assert "fails on a record, with ValueError" in result.stderr
    assert "078-05" not in result.stdout + result.stderr


def test_rows_that_a_load_brings_meanwhile_are_not_taken_for_deleted_ones(warehouse):
    warehouse.run()
    tap = (warehouse.root / "bin/tap").read_text().replace("exec ", "")
    waiting = "[ $3 != --discover ] && rm once && while [ ! -e go ]; do sleep 0.1; done"
    warehouse.write("bin/tap", f"{tap}{waiting}\nexit 0\n")
    once = warehouse.write("once", "")

    with warehouse.started("verify", "tap-shop", warehouse.name) as verify:
        wait_until(lambda: not once.exists())
        warehouse.source(users=4, orders=5)
        warehouse.run()
        warehouse.write("go", "")
        assert verify.wait(120) == 1

    output = "\n".join(warehouse.lines("output.txt"))
    assert "users: a load ran meanwhile" in output
    assert "orders: " not in output
    assert "gone from their source" not in output
