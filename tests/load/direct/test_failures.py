"""A copy that is in doubt, fails, stalls, or is stopped or killed."""

import signal
from contextlib import closing, contextmanager

import pytest

from tests.support.large_tables import ROWS, connect, create_large, is_copied
from tests.support.project import wait_until

pytestmark = pytest.mark.slow

_IS_WAITING = (
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


def _prepare(replica):
    """The source has `orders`, and the warehouse its table as the loader would make it."""
    create_large(replica.source)
    replica.replicate("INCREMENTAL", key="updated_at")
    replica.config.update(add_record_metadata=False, activate_version=False)
    replica.sql("CREATE SCHEMA raw")
    replica.sql("CREATE TABLE raw.orders (id bigint PRIMARY KEY, note text, updated_at timestamp)")


def test_a_sample_that_is_stored_otherwise_sends_its_stream_through_the_plugins(replica):
    _prepare(replica)
    create_large(replica.source, "users", 3)
    create_large(replica.source, "accounts")
    # A copy makes its staging table, as the loader never does, just before it compares the sample.
    replica.sql(
        "CREATE FUNCTION spoil() RETURNS event_trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN UPDATE raw.orders SET note = upper(note) WHERE id = {ROWS}; END $$; "
        "CREATE EVENT TRIGGER spoil ON ddl_command_end WHEN TAG IN ('CREATE TABLE AS') "
        "EXECUTE FUNCTION spoil()"
    )
    output = replica.run()

    assert "public-orders (the loader stored other values in 'note' than a copy would)" in output
    assert "Copied directly: public-accounts." in output
    assert output.count("6,000") >= 4  # The rows and the table of each.
    assert "6,200" not in output
    assert "Not verified" not in output
    assert all(is_copied(replica, name) for name in ("orders", "users", "accounts"))
    assert sum("replication_key_value" in mark for mark in replica.bookmarks().values()) == 3


def test_a_row_that_the_table_refuses_leaves_no_bookmark_ahead(replica):
    _prepare(replica)
    replica.sql("ALTER TABLE raw.orders ADD CHECK (id <> 17)")
    replica.save()
    with replica.started("run", *replica.pair) as run:  # The loader prints a traceback.
        assert run.wait(120) != 0
    output = "\n".join(replica.lines("output.txt"))

    assert "public-orders goes through the plugins: a query failed" in output
    assert "Verified" not in output
    assert "replication_key_value" not in replica.bookmarks().get("public-orders", {})


@contextmanager
def _held_up(replica):
    """A run whose bulk waits for another transaction. It must end with only its sample loaded."""
    replica.save().write("output.txt", "")
    with closing(connect(replica.database)) as rival:
        rival.cursor().execute("INSERT INTO raw.orders VALUES (17)")
        with replica.started("run", *replica.pair) as run:
            wait_until(lambda: replica.sql(_IS_WAITING) or run.poll() is not None, pause=0.2)
            yield run
            assert run.wait(60) != 0
    wait_until(lambda: not replica.sql(_IS_WAITING), pause=0.2)
    assert "Loaded in full" not in "\n".join(replica.lines("output.txt"))
    assert replica.count("orders") == 200
    assert "replication_key_value" not in replica.bookmarks().get("public-orders", {})


def test_a_copy_that_is_held_up_stalls(replica):
    _prepare(replica)
    replica.annotate(replica.tap, stall_seconds=15)
    with _held_up(replica):
        pass
    assert "nothing moved for 15 s in the direct copy" in "\n".join(replica.lines("output.txt"))


def test_a_copy_that_is_stopped_or_killed_is_completed_by_the_next_run(replica):
    _prepare(replica)
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with _held_up(replica) as run:
            run.send_signal(ending)
        assert "nothing moved" not in "\n".join(replica.lines("output.txt"))

    output = replica.run()
    assert "Copied directly: public-orders." in output
    assert "Not verified" not in output
    assert is_copied(replica)
    assert "replication_key_value" in replica.bookmarks()["public-orders"]
