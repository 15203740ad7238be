"""After a load, the keys that were sent are in the table."""

import re
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.awkward_keys import AWKWARD, MOMENT, NUMBER, ODD, TEXT, named, stream
from tests.support.marks import further
from tests.support.project import wait_until

pytestmark = pytest.mark.slow

UUIDS = [f"00000000-0000-4000-8000-00000000000{n}" for n in (1, 2)]


def on(*kinds):
    return pytest.mark.parametrize("warehouse", kinds, indirect=True)


def losses(output):
    """By stream, how many are missing, and of how many."""
    found = re.findall(r"(\S+): ([\d,]+) of ([\d,]+) (?:keys|rows) \w+ missing", output)
    return {name: tuple(int(n.replace(",", "")) for n in counts) for name, *counts in found}


def assert_verified(output):
    assert "Verified in the destination" in output
    assert "Not verified" not in output


@on("sqlite", further("postgres"), "pipelinewise")
def test_of_each_kind_of_key_just_the_lost_one_is_missed(warehouse):
    warehouse.config["primary_key_required"] = False
    warehouse.source({name: {**each, "rows": []} for name, each in AWKWARD.items()}, users=1)
    warehouse.run()
    for table in AWKWARD:
        warehouse.lose_rows(table)

    warehouse.source(AWKWARD, users=4)
    output = warehouse.run(ok=False)

    sent = {name: len(each["rows"]) for name, each in AWKWARD.items()} | {"pairs": 3}
    assert losses(output) == {name: (1, rows) for name, rows in sent.items()}
    assert f"loader '{warehouse.name}' did not store" in output
    assert f"{warehouse.schema}texts" in output
    assert warehouse.offsets() == dict.fromkeys(AWKWARD, 0) | {"users": 4}


@on("duckdb", further("sqlite"), "postgres", further("pipelinewise"))
def test_sound_loads_raise_no_alarm_and_verify_agrees(warehouse):
    gone = {"_sdc_deleted_at": "2024-01-01T00:00:00Z"}
    columns = {"id": {"type": "integer"}, "_sdc_deleted_at": {"type": ["string", "null"]}}
    rows = [{"id": 1}, {"id": 2}, {"id": 3}, {"id": 1} | gone, {"id": 2} | gone, {"id": 2}]
    warehouse.config.update(primary_key_required=False, hard_delete=True, add_record_metadata=True)
    # Names stay names in a query. The PipelineWise loaders cannot themselves take all of these.
    odd = {"target-duckdb": "it's 100% :odd?", "target-pipelinewise": "an odd one"}.get(
        warehouse.name, """it's 100% :odd? "x\""""
    )
    streams = AWKWARD | ODD | {odd: named(odd, "x') OR true --", "%s")}
    warehouse.source(streams, deleted={"columns": columns, "rows": rows}, **updates(7))
    if hasattr(warehouse, "database"):  # A time with an offset is stored in the server's zone.
        warehouse.sql(f"ALTER DATABASE {warehouse.database.name} SET timezone = 'Asia/Tokyo'")

    assert_verified(warehouse.run())

    compared = warehouse.verify(*streams)
    sent = {name: len(each["rows"]) for name, each in streams.items()} | {"pairs": 3}
    assert {name: each["at_source"] for name, each in compared.items()} == sent
    assert compared[odd]["at_destination"] == 2


def updated(column, old, new, times):
    """Rows 1 to 3, and then updates to them. The last update of row 3 goes back in time."""
    versions = [(1, old), (2, old), (3, old), (1, new), (2, new), (3, new), (3, old)]
    rows = [{"id": key, "at": at, "note": "lost" if key == 1 else "kept"} for key, at in versions]
    return {"columns": {"id": {"type": "integer"}, "at": column}, "rows": rows[:times]}


def updates(times):
    zoned = updated(MOMENT, "2024-03-01T23:00:00+09:00", "2024-03-02T23:00:00.9999999-08:00", times)
    return {
        "zoned": zoned | {"replication_key": "at"},
        "naive": updated(MOMENT, "2024-03-01 10:00:00", "2024-03-02 10:00:00", times)
        | {"bookmark_properties": ["at"]},
        "counted": updated({"type": "integer"}, 9, 10, times) | {"replication_key": "at"},
    }


@on(further("sqlite"), further("postgres"), "pipelinewise")
def test_an_update_that_is_lost_is_missed_and_no_other(warehouse):
    if hasattr(warehouse, "database"):
        warehouse.sql(f"ALTER DATABASE {warehouse.database.name} SET timezone = 'America/Denver'")
    warehouse.source(updates(3))
    assert_verified(warehouse.run())
    for table in updates(3):
        warehouse.lose_rows(table)
        if hasattr(warehouse, "database"):
            warehouse.sql(
                f"CREATE TRIGGER keep BEFORE UPDATE ON raw.{table} FOR EACH ROW "
                "WHEN (NEW.note = 'lost') EXECUTE FUNCTION lose()"
            )
    warehouse.source(updates(7))

    output = warehouse.run(ok=False)

    for table in updates(7):
        assert re.search(f"{table}: 1 of 3 rows in .* has an older `at` than was sent", output)
    assert warehouse.offsets() == dict.fromkeys(updates(7), 3)


@on("sqlite")
def test_no_other_row_stands_in_for_one_that_is_lost(warehouse):
    activate = {"message": {"type": "ACTIVATE_VERSION", "version": 1}}
    lost = [{"id": 1, "note": "lost"}, {"id": 2}]
    streams = {
        "versioned": {"keys": [], "rows": [*lost, activate], "is_whole": True},
        "eu-hits": {"keys": [], "rows": lost, "is_whole": True},
        "us-hits": {"keys": [], "rows": 3, "is_whole": True},
    }
    warehouse.config.update(hard_delete=False, add_record_metadata=True)
    warehouse.annotate(warehouse.tap, shared_tables=["hits"])
    warehouse.source(streams)
    assert_verified(warehouse.run())
    warehouse.lose_rows("versioned")
    warehouse.lose_rows("hits")
    warehouse.source(streams, coarse=stream(NUMBER, "0.5", "0.50000000000000000001", "7", "7.0"))

    output = warehouse.run(ok=False)

    shared = {"eu-hits": (1, 2), "us-hits": (1, 3)}
    assert losses(output) == {"versioned": (1, 2), "coarse": (1, 4)} | shared
    assert "too coarse" in output


def test_an_update_that_duckdb_takes_for_a_header_is_missed(warehouse):
    # Its only types are text, so the first row of the batch is dropped.
    rows = [{"id": key, "at": "2024-01-02T10:00:00Z", "note": "new"} for key in "ab"]
    columns = {"id": TEXT, "at": TEXT}
    warehouse.sql(
        "CREATE SCHEMA raw; "
        'CREATE TABLE raw.customers ("at" TEXT, id TEXT PRIMARY KEY, note TEXT); '
        "INSERT INTO raw.customers VALUES ('2024-01-01', 'a', ''), ('2024-01-01', 'b', '')"
    )
    warehouse.source(customers={"columns": columns, "rows": rows, "replication_key": "at"})
    assert "1 of 2 rows in dev.raw.customers has an older `at`" in warehouse.run(ok=False)


def test_the_row_that_duckdb_takes_for_a_header_is_missed_until_the_advice_is_followed(warehouse):
    warehouse.source(texts=AWKWARD["texts"])
    output = warehouse.run(ok=False)
    assert losses(output) == {"texts": (1, 7)}
    assert "`add_metadata_columns: true`" in output

    warehouse.config["add_metadata_columns"] = True
    assert_verified(warehouse.run())
    assert warehouse.count("texts") == 7


@on("sqlite")
def test_the_loaders_own_maps_are_followed(warehouse):
    warehouse.config["stream_maps"] = {
        "users": {"__alias__": "people", "id": "id + 1000"},
        "orders": {"__filter__": "id % 2 == 0"},
        "big_orders": {"__source__": "orders", "__filter__": "id > 100"},
        "events": {"__filter__": "id > 1"},
        "coded": {"code": "'c' + str(id)", "__key_properties__": ["code"]},
        "dropped": None,
    }
    streams = {"users": 3, "orders": 5, "events": {"keys": [], "rows": 3}, "coded": 2, "dropped": 2}
    warehouse.source(streams)
    assert_verified(warehouse.run())
    assert [warehouse.count(name) for name in ("people", "orders", "big_orders")] == [3, 2, 0]

    warehouse.lose_rows("people", "true")
    warehouse.lose_rows("orders", "NEW.id = 8")
    warehouse.source(streams, users=4, orders=9)
    assert losses(warehouse.run(ok=False)) == {"users": (1, 1), "orders": (1, 2)}


@on("sqlite")
def test_a_loader_that_replaces_a_table_with_no_key_raises_no_alarm(warehouse):
    warehouse.config["load_method"] = "overwrite"
    warehouse.source(events={"keys": [], "rows": 3, "is_whole": True})
    warehouse.run()
    assert_verified(warehouse.run())
    assert warehouse.count("events") == 3


@on("postgres")
def test_shards_that_replace_a_version_raise_no_alarm(warehouse):
    warehouse.config = {"sqlalchemy_url": warehouse.database.uri.replace("psycopg2", "psycopg")}
    warehouse.target["config"] = warehouse.config | {"hard_delete": True, "use_copy": True}
    warehouse.annotate(warehouse.tap, shards=2, independent_streams=True)
    for version in (1, 2):
        rows = [{"id": 1}, {"id": 2}, {"message": {"type": "ACTIVATE_VERSION", "version": version}}]
        whole = {"rows": rows, "fields": {"version": version}, "is_whole": True}
        warehouse.source(users=whole, events=whole | {"keys": []}, moments=AWKWARD["moments"])
        assert_verified(warehouse.run())
    assert warehouse.sql("SELECT count(*) FROM melty.events") == [(2,)]


@on("pipelinewise")
def test_a_large_load_is_sampled_with_its_first_and_last(warehouse):
    warehouse.source(users=0)
    warehouse.run()
    warehouse.lose_rows("users", "NEW.id IN (1, 25000)")
    warehouse.source(users=25_000)
    output = warehouse.run(ok=False)
    assert losses(output) == {"users": (2, 10_000)}
    assert "sample of the 25,000 rows" in output


@on("pipelinewise")
def test_a_run_that_fails_still_puts_back_the_bookmark_of_lost_rows(warehouse):
    warehouse.run()
    warehouse.lose_rows("users", "NEW.id = 4")
    warehouse.source(users=6, orders=7, later=1)
    warehouse.tap["config"]["fail_after"] = "orders"
    output = warehouse.run(ok=False)
    assert "the source broke" in output
    assert losses(output) == {"users": (1, 3)}
    assert warehouse.offsets() == {"users": 3, "orders": 7}
    assert re.search(r"Verified in the destination: \S*orders \(7 rows\)\.", output)
    assert "later (the load failed" in output


@on("pipelinewise")
def test_what_a_killed_run_saved_is_checked_by_the_next(warehouse):
    warehouse.run()
    warehouse.lose_rows("users", "NEW.id = 4")
    # It flushes all streams, and confirms their state, at the sixth order. The rest stays unstored.
    warehouse.config.update(batch_size_rows=6, flush_all_streams=True)
    warehouse.source(users=6, people=named("id", "ann7@example.com", "Ann", *UUIDS), orders=13)
    holding = warehouse.write("hold-after-orders", "")
    with warehouse.save().started("run", "tap-shop", warehouse.name) as run:
        wait_until(lambda: warehouse.offsets()["users"] == 6, pause=0.3)
        run.send_signal(signal.SIGKILL)

    with closing(sqlite3.connect(warehouse.root / ".meltano/meltano.db")) as system:
        stored = "".join(system.iterdump())
    assert [key in stored for key in (UUIDS[0], "ann7@", "Ann")] == [True, False, False]

    holding.unlink()
    output = warehouse.run("--force", ok=False)
    assert re.search(r"users: \S+ lacks 1 of the 3 rows", output)
    assert f"resync tap-shop {warehouse.name} users" in output

    warehouse.sql("DROP TRIGGER lose ON raw.users; INSERT INTO raw.users (id) VALUES (4)")
    output = warehouse.run("--force")
    assert losses(output) == {}
    assert "resync" not in output


@on("pipelinewise")
def test_a_look_reads_little_of_a_large_table_and_can_be_switched_off(warehouse):
    warehouse.run()
    warehouse.sql("INSERT INTO raw.users (id) SELECT generate_series(1000, 300000); ANALYZE")
    reads = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'users'"
    sessions = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"

    def rows_read():
        wait_until(lambda: len(warehouse.sql(sessions)) == 1)  # Each reports its reads as it ends.
        return warehouse.sql(reads)[0][0]

    def load(rows, seconds):
        warehouse.source(users=rows)
        warehouse.annotate(warehouse.target, look_seconds=seconds)
        before = rows_read()
        return warehouse.run(), rows_read() - before

    (unseen, loaders_own), (output, with_look) = load(10, 0), load(17, 60)

    assert re.search("Not verified: .*look_seconds: 0", unseen)
    assert 7 <= with_look - loaders_own < 100
    assert_verified(output)
    assert re.search(r"raw\.users \(about 29\d,\d{3} rows", output)


@on("pipelinewise")
def test_a_look_that_is_forbidden_or_too_slow_leaves_the_load_unverified(warehouse):
    warehouse.source(users=3)
    warehouse.run()
    role = f"writer_{warehouse.database.name}"
    warehouse.sql(
        f"CREATE ROLE {role} LOGIN PASSWORD 'writer-s3cret'; GRANT ALL ON SCHEMA raw TO {role}; "
        f"GRANT ALL ON raw.users TO {role}; ALTER TABLE raw.users ENABLE ROW LEVEL SECURITY; "
        "CREATE POLICY adds ON raw.users FOR INSERT WITH CHECK (true)"
    )
    warehouse.config.update(user=role, password="writer-s3cret")
    warehouse.source(users=5)

    output = warehouse.run()

    assert re.search("Not verified: users .*row-level security", output)
    assert warehouse.count("users") == 5

    warehouse.config.update(user=warehouse.database.user, password=warehouse.database.password)
    warehouse.sql(
        "ALTER TABLE raw.users RENAME TO stored; "
        "CREATE VIEW raw.users AS SELECT stored.* FROM raw.stored, pg_sleep(600)"
    )
    warehouse.annotate(warehouse.target, look_seconds=1)
    assert re.search("Not verified: users .*over 1 s.*look_seconds", warehouse.run())


def test_an_unknown_loader_is_unverified_and_is_never_imported(project):
    project.write(
        "bin/target", "#!/usr/bin/env python3\nopen('starts', 'a').write('x')\nopen(0).read()"
    )
    output = project.cli("run", "tap-shop", "target-files").stderr
    assert re.search("Not verified: .*not one that can be looked into", output)
    assert project.lines("starts") == ["x"]


@on("sqlite")
def test_what_cannot_be_looked_up_is_unverified(warehouse):
    manifest = [warehouse.write("batch.jsonl", '{"id": 1}\n').as_uri()]
    batch = {"type": "BATCH", "encoding": {"format": "jsonl", "compression": "none"}}
    columns = {"id": {"type": "integer"}, "note": {"type": ["string", "null"]}}
    rekey = {"type": "SCHEMA", "schema": {"properties": columns}, "key_properties": ["note"]}
    warehouse.source(
        users={"rows": [{"message": batch | {"manifest": manifest}}]},
        orders=3,
        rekeyed={"rows": [{"id": 1}, {"message": rekey}, {"id": 2, "note": "b"}]},
        nulls={"keys": ["id", "note"], "rows": [{"id": 1, "note": "a"}, {"id": 2, "note": None}]},
    )
    warehouse.config["stream_maps"] = {"orders": {"id": "randint(10**15)"}}
    warehouse.sql("CREATE TABLE nulls (id INTEGER, note VARCHAR, PRIMARY KEY (id, note))")
    output = warehouse.run()
    assert "rekeyed (its key changed" in output
    assert "nulls (it has records whose key is null" in output
    assert "users (it was sent as batch files)" in output
    assert "orders (the loader's `stream_maps` gives other keys each time)" in output
