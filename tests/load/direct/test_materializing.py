"""A direct copy in shards, from the command line and then as a materialization."""

import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import materialize, rows
from tests.support.large_tables import ROWS, create_large, is_copied

pytestmark = pytest.mark.slow

_TABLES = ("orders", "users")


def test_shards_copy_side_by_side_and_a_small_increment_goes_through_the_plugins(replica):
    for name in _TABLES:
        create_large(replica.source, name)
    replica.source.query("UPDATE users SET updated_at = NULL WHERE id <= 7")
    replica.replicate("INCREMENTAL", key="updated_at").annotate(replica.tap, shards=2)
    replica.document["jobs"] = [{"name": "load", "tasks": [" ".join(replica.pair)]}]
    output = replica.run()
    assert output.count("Copied directly: ") == 2
    assert output.count("Checked: a sample of the keys") == 2
    assert "7 with no updated_at" in output
    assert all(is_copied(replica, name) for name in _TABLES)
    newest = {mark["replication_key_value"] for mark in replica.bookmarks().values()}
    assert newest == {"2024-01-05T04:00:00.000000+00:00"}

    change = "UPDATE {} SET note = 'new', updated_at = '2024-02-01 00:00+00' WHERE id > {}"
    replica.source.query(change.format("orders", 0))
    replica.source.query(change.format("users", ROWS - 100))
    replica.cli("prepare")
    result = materialize(build_meltano_definitions(replica.root))

    assert rows(result) == {"public-orders": ROWS, "public-users": 100}
    # All the rows of a bulk are extracted at one moment.
    [(moments,)] = replica.sql("SELECT count(DISTINCT _sdc_extracted_at) FROM raw.orders")
    assert moments <= 201
    assert all(is_copied(replica, name) for name in _TABLES)
    newest = {mark["replication_key_value"] for mark in replica.bookmarks().values()}
    assert newest == {"2024-02-01T00:00:00.000000+00:00"}
