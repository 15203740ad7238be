"""Change capture with the published taps, on a real replication slot and a real binlog."""

import json
import re
import shlex
import signal
import subprocess
from contextlib import closing

import pytest

from tests.support.environment import meltano
from tests.support.marks import further
from tests.support.postgres import PostgresServer
from tests.support.project import wait_until
from tests.support.replicas import PostgresReplica
from tests.support.warehouses import Postgres

pytestmark = pytest.mark.slow

# Text that does not compress, so that PostgreSQL keeps it outside its row.
LONG = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 400) AS n)"

# The quickest loader, for what depends on the slot alone.
into_duckdb = pytest.mark.parametrize("replica", ["duckdb"], indirect=True)


def with_notes(replica):
    replica.source.query(
        "CREATE TABLE notes (id int PRIMARY KEY, title text, body text); "
        "INSERT INTO notes VALUES (1, 'one'), (2, 'two')"
    )
    return replica.capture_changes()


@pytest.fixture
def loaded(replica):
    """The table `notes`, after its first copy."""
    with_notes(replica).run()
    return replica


def assert_same(replica, table="notes", columns="id, title, body"):
    live = f"SELECT {columns} FROM raw.{table} WHERE _sdc_deleted_at IS NULL ORDER BY 1"
    assert replica.sql(live) == replica.source.query(f"SELECT {columns} FROM {table} ORDER BY 1")


def failed_run(replica):
    """The output of a run in which the loader fails, with a traceback of its own."""
    replica.write("output.txt", "")
    with replica.save().started("run", *replica.pair) as run:
        assert run.wait(120) == 1
    return (replica.root / "output.txt").read_text()


def follow_remedy(replica, output):
    replica.cli(*shlex.split(re.search(r"`meltano-dagster (resync .*?)`", output)[1]))


def test_a_failed_load_leaves_the_slot_and_a_quiet_one_moves_it(loaded):
    start = loaded.slots()
    assert list(start) == [loaded.slot]
    loaded.sql("ALTER TABLE raw.notes ADD CONSTRAINT refuses CHECK (id <> 3)")
    loaded.source.query("INSERT INTO notes VALUES (3, 'three'); DELETE FROM notes WHERE id = 1")
    failed = failed_run(loaded)
    assert loaded.slots() == start

    loaded.sql("ALTER TABLE raw.notes DROP CONSTRAINT refuses")
    loaded.run()
    assert_same(loaded)
    before = loaded.slots()[loaded.slot]
    loaded.source.query("CREATE SCHEMA other CREATE TABLE t (id int)")
    quiet = loaded.run()
    assert re.search(r"public-notes +0 ", quiet)
    assert "warning" not in quiet + failed
    position = loaded.bookmarks()["public-notes"]["replication_key_value"]
    assert loaded.slots() == {loaded.slot: position}
    assert position > before


@into_duckdb
def test_what_the_tap_confirms_is_only_a_copy_which_a_kill_leaves_until_the_next_run(loaded):
    start = loaded.slots()
    loaded.tap["config"]["replication_idle_exit_seconds"] = 600
    loaded.source.query("UPDATE notes SET title = 'changed'")
    reading = "SELECT slot_name FROM pg_replication_slots WHERE active AND database = %s"
    with loaded.save().started("run", *loaded.pair) as run:
        [(copy,)] = wait_until(
            lambda: loaded.source.query(reading, [loaded.source.name]), pause=0.2
        )
        run.kill()
    wait_until(lambda: not loaded.source.query(reading, [loaded.source.name]), pause=0.2)
    # What the tap does by itself after 30 s, whatever the loader has stored.
    loaded.source.query("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [copy])
    assert loaded.slots()[loaded.slot] == start[loaded.slot]
    assert f"pg_drop_replication_slot('{copy}')" in loaded.cli("check", ok=None).stdout

    loaded.tap["config"]["replication_idle_exit_seconds"] = 0
    loaded.run()
    assert_same(loaded)
    assert list(loaded.slots()) == [loaded.slot]
    assert "slot" not in loaded.cli("check", ok=None).stdout.replace(str(loaded.root), "")


@into_duckdb
def test_a_run_that_is_stopped_drops_its_copy(replica):
    with_notes(replica).tap["config"]["replication_idle_exit_seconds"] = 600
    with replica.save().started("run", *replica.pair) as run:
        wait_until(lambda: "Starting single-connection" in "".join(replica.lines("output.txt")))
        run.send_signal(signal.SIGINT)
        assert run.wait(60) != 0
    assert list(replica.slots()) == [replica.slot]


@into_duckdb
def test_a_transaction_that_spans_a_run_arrives_whatever_the_taps_mode(replica):
    replica.source.query("CREATE TABLE tags (id int PRIMARY KEY); INSERT INTO tags VALUES (1)")
    with_notes(replica)
    for name in ("auto_bootstrap_log_based", "log_based_single_connection"):
        del replica.tap["config"][name]
    with closing(replica.source.connect()) as slow:
        slow.cursor().execute("INSERT INTO notes VALUES (3, 'late'); INSERT INTO tags VALUES (3)")
        replica.run()
        replica.source.query("INSERT INTO notes VALUES (4, 'prompt')")
        replica.run()
        slow.commit()
    replica.run()
    assert_same(replica)
    assert_same(replica, "tags", "id")


@into_duckdb
def test_a_transaction_that_commits_while_the_table_is_first_copied_arrives(replica):
    with_notes(replica).tap["config"]["replication_idle_exit_seconds"] = 3
    with closing(replica.source.connect()) as slow:
        slow.cursor().execute("INSERT INTO notes VALUES (3, 'late')")
        with replica.save().started("run", *replica.pair) as run:
            wait_until(lambda: "Starting single-connection" in "".join(replica.lines("output.txt")))
            slow.commit()
            assert run.wait(60) == 0
    replica.tap["config"]["replication_idle_exit_seconds"] = 0
    replica.run()
    assert_same(replica)


@into_duckdb
def test_the_slot_stays_when_the_tap_ends_before_the_server_has_sent_anything(replica):
    replica.source.query("CREATE TABLE notes (id int PRIMARY KEY, language regconfig)")
    replica.capture_changes().run()
    replica.source.query("INSERT INTO notes VALUES (1, 'english')")
    start = replica.slots()
    with closing(replica.source.connect()) as blocking:
        # The server cannot decode the row meanwhile, as if it had a long log to get through.
        blocking.cursor().execute("LOCK TABLE pg_ts_config")
        with replica.started("run", *replica.pair) as run:
            wait_until(lambda: "WAL read complete" in "".join(replica.lines("output.txt")))
            blocking.rollback()
            assert run.wait(60) == 0
    assert "[slot-behind]" in "".join(replica.lines("output.txt"))
    assert replica.slots() == start
    replica.run()
    assert_same(replica, columns="id")


@into_duckdb
def test_a_stream_that_the_slot_has_passed_is_copied_again(replica):
    replica.source.query("CREATE TABLE tags (id int PRIMARY KEY); INSERT INTO tags VALUES (1)")
    with_notes(replica).run()
    replica.tap["select"] = ["public-notes.*"]
    replica.source.query("INSERT INTO tags VALUES (2)")
    replica.run()
    del replica.tap["select"]
    replica.run()
    assert_same(replica, "tags", "id")


@into_duckdb
def test_a_slot_that_is_missing_or_made_anew_holds_back_only_its_streams(replica):
    replica.source.query("CREATE TABLE tags (id int PRIMARY KEY, name text)")
    replica.source.query("CREATE TABLE notes (id int PRIMARY KEY, title text, body text)")
    replica.capture_changes("public-notes").drop_slots()
    first = replica.run(ok=False)
    assert "[slot-missing]" in first
    follow_remedy(replica, first)

    replica.drop_slots()
    replica.source.query("INSERT INTO notes VALUES (3, 'between'); INSERT INTO tags VALUES (1)")
    replica.create_slot()
    refusal = replica.run(ok=False)
    assert "[slot-ahead]" in refusal
    assert replica.count("tags") == 1
    follow_remedy(replica, refusal)
    replica.source.query("INSERT INTO notes VALUES (4, 'after')")
    replica.run()
    assert_same(replica)


@pytest.fixture
def cramped(request):
    """A source whose server has one slot, and keeps little of its log for it."""
    settings = {"max_replication_slots": 1, "max_slot_wal_keep_size": 0, "synchronous_commit": "on"}
    with PostgresServer(**settings) as server:
        yield with_notes(PostgresReplica(Postgres(request), server.create_database()))


@pytest.mark.long
def test_with_no_free_slot_a_failure_holds_the_streams_back_as_does_a_lost_slot(cramped):
    assert "max_replication_slots" in cramped.run()
    cramped.sql("ALTER TABLE raw.notes ADD CONSTRAINT refuses CHECK (id <> 3)")
    cramped.source.query("INSERT INTO notes VALUES (3, 'three')")
    failed = failed_run(cramped)
    assert "[changes-consumed]" in failed
    assert "read again" not in failed
    cramped.sql("ALTER TABLE raw.notes DROP CONSTRAINT refuses")
    assert "[changes-consumed]" in cramped.run(ok=False)

    for sql in ["UPDATE notes SET body = 'b'", "SELECT pg_switch_wal()", "CHECKPOINT"] * 2:
        cramped.source.query(sql)
    refusal = cramped.run(ok=False)
    assert "[slot-lost]" in refusal
    follow_remedy(cramped, refusal)
    cramped.source.query("INSERT INTO notes VALUES (4, 'four')")
    cramped.run()
    assert_same(cramped)


def test_a_change_is_completed_and_typed_as_its_row_is(replica):
    query = replica.source.query
    query(
        "CREATE TYPE mood AS ENUM ('calm', 'cross'); CREATE TABLE \"odd:Docs\" (code bytea, "
        "at timestamptz, name text, title text, body text, doc jsonb, sizes int[], moods mood[], "
        "PRIMARY KEY (code, at, name))"
    )
    insert = (
        f"INSERT INTO \"odd:Docs\" VALUES ('\\x00ff', '2020-01-01 10:00:00.5+02', %s, 'a', {LONG}, "
        "%s, '{1,2}', '{calm}')"
    )
    query(insert, ["it's", json.dumps("a string")])
    replica.capture_changes().run()
    query(insert, ["new", json.dumps({"a": [1.5]})])
    query(insert, ["gone", "[]"])
    query("UPDATE \"odd:Docs\" SET title = 'b'; DELETE FROM \"odd:Docs\" WHERE name = 'gone'")
    replica.run()

    [(table,)] = replica.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'raw'")
    columns = "name, title, body, doc, sizes, moods::text"
    live = f'SELECT {columns} FROM raw."{table}" WHERE _sdc_deleted_at IS NULL ORDER BY 1'
    assert replica.sql(live) == query(f'SELECT {columns} FROM "odd:Docs" ORDER BY 1')


def test_a_changed_decimal_keeps_its_digits_and_each_change_its_own_value(replica):
    query = replica.source.query
    query(
        "CREATE TABLE sums (id int PRIMARY KEY, free numeric, wide numeric(30,10)); "
        "CREATE TABLE keyless (free numeric, n serial); ALTER TABLE keyless REPLICA IDENTITY FULL"
    )
    replica.capture_changes().run()
    query(
        "INSERT INTO sums VALUES (1, 0.1000000000000000000001, 12345678901234567890.0123456789), "
        "(2, 1.5, NULL), (3, 2.5, 'NaN'); INSERT INTO keyless VALUES (1.5)"
    )
    query("UPDATE sums SET free = 7.00000000000000000007 WHERE id = 2")
    query("DELETE FROM sums WHERE id = 3")
    replica.with_mapping({"history": {"__source__": "public-sums", "__key_properties__": []}})
    replica.run()

    assert_same(replica, "sums", "id, free, wide")
    assert_same(replica, "keyless", "free")
    history = replica.sql("SELECT free::text FROM raw.history WHERE id > 1 ORDER BY _sdc_lsn")
    assert history == [("1.5",), ("2.5",), ("7.00000000000000000007",), (None,)]

    query("INSERT INTO keyless VALUES (1234567890.0123456789012)")
    assert "[change-without-key]" in replica.run(ok=False)
    assert replica.count("keyless") == 1
    query("ALTER TABLE keyless ADD PRIMARY KEY (n)")
    replica.sql("ALTER TABLE raw.keyless ADD PRIMARY KEY (n)")
    replica.run()
    assert_same(replica, "keyless", "n, free")


def test_a_change_has_an_infinite_time_as_the_first_copy_does(replica):
    query = replica.source.query
    query(
        "CREATE TABLE terms (id int PRIMARY KEY, at timestamp, until timestamptz, day date, "
        "closes time, note text)"
    )
    insert = (
        "INSERT INTO terms SELECT %s + n, e::timestamp, e::timestamptz, e::date, '24:00', e "
        "FROM unnest(ARRAY['infinity', '-infinity']) WITH ORDINALITY AS ends (e, n)"
    )
    query(insert, [0])
    replica.capture_changes().run()
    query(insert, [2])
    replica.run()

    rows = replica.sql("SELECT at, until, day, closes, note FROM raw.terms ORDER BY id")
    assert rows[:2] == rows[2:]
    assert [(row[0].year, row[-1]) for row in rows[2:]] == [(9999, "infinity"), (1, "-infinity")]


def test_a_mapper_sees_the_value_and_nothing_that_the_tap_hides_is_loaded_or_made_null(replica):
    replica.source.query(
        "CREATE TABLE notes (id int PRIMARY KEY, title text, body text, hidden text, dropped text);"
        f"INSERT INTO notes VALUES (1, 'one', {LONG}, {LONG}, {LONG});"
        "CREATE TABLE people (id text PRIMARY KEY, title text, body text);"
        f"INSERT INTO people VALUES ('a', 'one', {LONG})"
    )
    replica.capture_changes()
    replica.tap["select"] = ["*.*", "!public-notes.hidden"]
    replica.tap["config"]["stream_maps"] = {
        "public-notes": {"dropped": "__NULL__"},
        "public-people": {"id": "md5(id)"},
    }
    replica.with_mapping({"public-notes": {"body": "md5(body)"}})
    replica.run()
    replica.source.query("UPDATE notes SET title = 'changed'")
    replica.run()

    [(row,)] = replica.sql("SELECT to_jsonb(notes) FROM raw.notes")
    [(digest,)] = replica.source.query("SELECT md5(body) FROM notes")
    own = {name: value for name, value in row.items() if not name.startswith("_sdc_")}
    assert own == {"id": 1, "title": "changed", "body": digest}

    # With its key hidden, a change cannot be completed.
    replica.source.query("UPDATE people SET title = 'changed'")
    assert "[change-without-key]" in replica.run(ok=False)
    assert replica.sql("SELECT length(body) FROM raw.people") == [(12800,)]


def test_tables_whose_changes_would_not_come_are_refused_and_their_remedies_work(replica):
    replica.source.query(
        "CREATE TABLE events (id int PRIMARY KEY) PARTITION BY RANGE (id); "
        "CREATE TABLE events_1 PARTITION OF events DEFAULT; "
        "CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY); "
        "CREATE TABLE keyless (id int NOT NULL); CREATE UNIQUE INDEX ON keyless (id); "
        "CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE); INSERT INTO deferred VALUES (1)"
    )
    refusal = replica.capture_changes().run(ok=False)
    assert re.search(r"\[partitioned-table\].*\n +public-events: public.events\nSelect", refusal)
    assert re.search(r"\[table-not-in-log\].*\n +public-scratch: public.scratch\nRead", refusal)
    statements = re.findall(r"ALTER TABLE .*", refusal)
    assert len(statements) == 2

    for statement in statements:
        replica.source.query(statement)
    replica.tap["select"] = ["*.*", "!public-events.*", "!public-scratch.*"]
    replica.run()
    replica.source.query("INSERT INTO events VALUES (1); DELETE FROM deferred")
    replica.run()
    assert_same(replica, "events_1", "id")
    assert_same(replica, "deferred", "id")


@pytest.mark.parametrize(
    ("replica", "stays"),
    [("postgres", True), further("duckdb", False), further("pipelinewise", False)],
    indirect=["replica"],
)
def test_the_manual_says_what_follows_a_delete_a_changed_key_and_a_truncation(replica, stays):
    replica.config["hard_delete"] = True
    with_notes(replica).run()
    replica.source.query("DELETE FROM notes WHERE id = 1; UPDATE notes SET id = 20; TRUNCATE notes")
    replica.source.query("INSERT INTO notes VALUES (30, 'new'), (31, 'new'), (32, 'new')")
    replica.run()
    rows = replica.sql("SELECT id, title, _sdc_deleted_at IS NULL FROM raw.notes ORDER BY id")
    old = [(1, None, False)] * stays + [(2, "two", True), (20, "two", True)]
    assert rows == old + [(number, "new", True) for number in (30, 31, 32)]

    # Some loaders confirm no state unless they were sent a record.
    before = replica.slots()[replica.slot]
    replica.source.query("CREATE SCHEMA other")
    assert "warning |" not in replica.run()
    assert replica.slots()[replica.slot] > before

    replica.verify("--repair", "--deleted=remove")
    assert_same(replica)


@into_duckdb
def test_meltano_takes_turns_on_the_slot(loaded):
    loaded.source.query("INSERT INTO notes VALUES (3, 'for Meltano')")
    command = [meltano(), "run", "--no-install", *loaded.pair]
    subprocess.run(command, cwd=loaded.root, check=True, capture_output=True)
    assert_same(loaded)
    loaded.source.query("UPDATE notes SET title = 'for us' WHERE id = 3")
    loaded.run()
    assert_same(loaded)


def test_a_quiet_run_on_a_binlog_moves_its_bookmark_and_a_failed_one_loses_nothing(mysql_replica):
    replica, stream = mysql_replica, f"{mysql_replica.source.name}-notes"
    replica.source.query(
        "CREATE TABLE notes (id int PRIMARY KEY); CREATE TABLE others (id int PRIMARY KEY); "
        "INSERT INTO notes VALUES (1)"
    )
    replica.tap["select"] = [f"{stream}.*"]
    replica.replicate("LOG_BASED").run()
    replica.sql("ALTER TABLE raw.notes ADD CONSTRAINT refuses CHECK (id <> 2)")
    replica.source.query("INSERT INTO notes VALUES (2)")
    failed_run(replica)
    replica.sql("ALTER TABLE raw.notes DROP CONSTRAINT refuses")
    replica.run()
    assert replica.count("notes") == 2

    before = replica.bookmarks()[stream]["log_pos"]
    replica.source.query("INSERT INTO others VALUES (1); INSERT INTO others VALUES (2)")
    assert "warning |" not in replica.run()
    assert replica.bookmarks()[stream]["log_pos"] > before


def test_pipelinewise_is_asked_which_slot_it_would_read(replica):
    query, database = replica.source.query, replica.source.name
    query("CREATE TABLE notes (id int PRIMARY KEY); INSERT INTO notes VALUES (1)")
    for name in ("", "_first", "_second"):
        slot = f"pipelinewise_{database}{name}"
        query("SELECT pg_create_logical_replication_slot(%s, 'wal2json')", [slot])
    # It pins a psycopg2 that cannot sign in with SCRAM on Arm, so its needs are listed here.
    pip_url = (
        "--no-deps pipelinewise-tap-postgres==2.1.0 psycopg2-binary strict-rfc3339 six pytz "
        "pipelinewise-singer-python==1.3.0 backoff==1.10.0 ciso8601 python-dateutil simplejson "
        "jsonschema==3.2.0 attrs pyrsistent setuptools"
    )
    replica.tap.update(name="tap-first", executable="tap-postgres", pip_url=pip_url)
    replica.tap["config"].update(dbname=database, tap_id="first", filter_schemas="public")
    second = {"name": "tap-second", "inherit_from": "tap-first", "config": {"tap_id": "second"}}
    replica.document["plugins"]["extractors"].append(second)
    replica.config["default_target_schema"] = "${MELTANO_EXTRACTOR_NAME}"
    replica.replicate("LOG_BASED").save().cli("run", "tap-first", replica.name)

    assert "ignores its `tap_id`" in replica.cli("run", "tap-second", replica.name, ok=False).stderr
    query("SELECT pg_drop_replication_slot(%s)", [f"pipelinewise_{database}"])
    replica.cli("run", "tap-second", replica.name)
