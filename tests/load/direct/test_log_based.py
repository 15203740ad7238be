"""The first copy of a log-based table."""

import pytest

from tests.support.large_tables import create_large, is_copied, written_to
from tests.support.marks import further

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("replica", ["postgres", further("duckdb")], indirect=True)
def test_the_first_copy_is_direct_and_no_change_is_lost(replica):
    create_large(replica.source)
    replica.capture_changes()
    replica.tap["config"]["replication_max_run_seconds"] = 1  # The log never falls quiet.
    with written_to(replica.source, seed=1):
        output = replica.run()
    assert "Copied directly: public-orders." in output
    assert "Not verified" not in output
    assert replica.sql("SELECT count(*) FROM raw.orders WHERE _sdc_lsn IS NULL")[0][0] > 4000

    del replica.tap["config"]["replication_max_run_seconds"]
    assert "public-orders (its changes come from the log)" in replica.run()
    assert is_copied(replica)


@pytest.mark.long
def test_a_stream_stays_copied_when_another_of_its_slot_is_given_up(replica):
    for name in ("orders", "users"):
        create_large(replica.source, name)
    replica.sql("CREATE SCHEMA raw; CREATE TABLE raw.users (id integer PRIMARY KEY)")
    output = replica.capture_changes().run()

    assert "Copied directly: public-orders." in output
    assert "Through the plugins: public-users (the column 'id' of " in output
    assert all(is_copied(replica, name) for name in ("orders", "users"))
