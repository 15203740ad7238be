"""Which rows a receipt names."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.load.resume.receipts import newest_rows


def rows(ids):
    return [json.dumps({"id": n, "at": n}) for n in ids]


def ids(receipt):
    return {json.loads(row)["id"] for row in receipt}


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), min_size=1, max_size=8))
def test_a_backup_that_lacks_two_rows_has_none_of_them_however_many_are_read_again(runs):
    receipt, total = newest_rows(rows(range(30)), "at", ()), 30
    for new, read_again in runs:
        sent = rows(range(max(total - read_again, 0), total + new))
        receipt, total = newest_rows(sent, "at", receipt), total + new
        assert 2 <= len(receipt) <= 20
        assert total - 1 in ids(receipt)
        assert new < 2 or min(ids(receipt)) >= total - new


@pytest.mark.parametrize(
    ("key", "is_named"),
    [
        (7, True),
        ("2024-03-01T10:00:00.5+02:00", True),
        ("0b9f7c1e-5a44-4c1d-9d0e-3f2a6b7c8d9e", True),
        ("ann@example.com", False),
        ("+44 20 7946 0000", False),
        ("cus_9f2", False),
        (None, False),
    ],
)
def test_only_a_number_a_time_or_a_uuid_is_stored(key, is_named):
    records = [json.dumps({"id": key, "line": n}) for n in (1, 2)]
    assert bool(newest_rows(records, None, ())) is is_named
