"""A copy that is in doubt, fails, stalls or is stopped."""

from contextlib import closing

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


@pytest.mark.parametrize("ending", ["stall", "stop"])
def test_a_copy_that_is_held_up_can_stall_or_be_stopped(replica, ending):
    _prepare(replica)
    if ending == "stall":
        replica.annotate(replica.tap, stall_seconds=15)
    replica.save()
    with closing(connect(replica.database)) as rival:
        rival.cursor().execute("INSERT INTO raw.orders VALUES (17)")
        with replica.started("run", *replica.pair) as run:
            wait_until(lambda: replica.sql(_IS_WAITING) or run.poll() is not None, pause=0.2)
            if ending == "stop":
                run.terminate()
            assert run.wait(60) != 0

    output = "\n".join(replica.lines("output.txt"))
    assert ("nothing moved for 15 s in the direct copy" in output) is (ending == "stall"), output
    assert "Loaded in full" not in output
    assert replica.count("orders") == 200
    assert "replication_key_value" not in replica.bookmarks().get("public-orders", {})
