"""`verify` of a stream that can be read without the tap."""

import json

import pytest

from tests.support.large_tables import ROWS, create_large, is_copied
from tests.support.marks import further

pytestmark = pytest.mark.slow


def _verify(replica, *options, is_direct=True):
    replica.annotate(replica.tap, direct_copy=is_direct)
    replica.save()
    result = replica.cli("verify", *replica.pair, "--format=json", *options, ok=None)
    assert ("tap-postgres |" in result.stderr) is not is_direct, result.stderr
    found = {each["stream"]: each for each in json.loads(result.stdout)}
    assert found["public-users"]["at_destination"] == 3
    return result.returncode, found["public-orders"]


@pytest.mark.parametrize("replica", [further("postgres"), "duckdb"], indirect=True)
def test_it_finds_and_mends_just_what_the_tap_would(replica):
    source = replica.source
    create_large(source, more=", closes time DEFAULT '18:00'")
    create_large(source, "users", 3)
    source.query("UPDATE orders SET closes = '24:00' WHERE id IN (40, 41)")  # An unusual value.
    replica.replicate("INCREMENTAL", key="updated_at").run()
    exit_code, found = _verify(replica)
    assert (exit_code, found["at_source"], found["at_destination"]) == (0, ROWS, ROWS)

    replica.sql("DELETE FROM raw.orders WHERE id IN (1, 2, 40)")
    replica.sql("UPDATE raw.orders SET note = NULL WHERE id = 41 OR id BETWEEN 10 AND 12")
    source.query(
        "DELETE FROM orders WHERE id BETWEEN 20 AND 24; INSERT INTO orders VALUES (0, 'new', now())"
    )
    exit_code, found = _verify(replica)
    assert [found[name] for name in ("missing", "different", "deleted", "pending")] == [3, 4, 5, 1]
    assert (exit_code, found) == _verify(replica, is_direct=False)

    source.query("DELETE FROM orders WHERE id = 0")
    assert _verify(replica, "--repair", "--deleted", "remove")[0] == 0
    assert is_copied(replica)
