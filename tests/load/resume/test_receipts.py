"""Which rows a receipt names."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.load.resume.issuing import rows_for_receipt


def rows(ids):
    return [json.dumps({"id": n, "at": n}) for n in ids]


def ids(receipt):
    return {json.loads(row)["id"] for row in receipt}


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), min_size=1, max_size=8))
def test_a_backup_that_lacks_two_rows_has_none_of_them_however_many_are_read_again(runs):
    receipt, total = rows_for_receipt(rows(range(30)), "at", ()), 30
    for new, read_again in runs:
        sent = rows(range(max(total - read_again, 0), total + new))
        receipt, total = rows_for_receipt(sent, "at", receipt), total + new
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
    assert bool(rows_for_receipt(records, None, ())) is is_named


def test_a_row_that_is_dated_far_ahead_is_never_named_as_each_run_reads_it_again():
    times = {1: "2020-01-01T00:00:00Z", 2: "2020-01-02T00:00:00Z", 3: "2999-01-01T00:00:00Z"}
    records = [json.dumps({"id": key, "at": time}) for key, time in times.items()]
    assert ids(rows_for_receipt(records, "at", ())) == {1, 2}


def test_a_single_new_row_is_named_with_one_that_has_not_been_erased():
    assert ids(rows_for_receipt(rows([9]), "at", rows([8, 7, 6]))) == {9, 8}
    assert ids(rows_for_receipt(rows([9]), "at", rows([8, 7, 6]), erased=1)) == {9, 8, 7}


def test_rows_that_are_read_again_are_not_named_although_no_receipt_has_them():
    sent = rows(range(90, 104))
    assert ids(rows_for_receipt(sent, "at", (), bookmark=100)) == {101, 102, 103}
    assert ids(rows_for_receipt(sent, "at", rows([95, 80]), bookmark=102)) == {102, 103}


def test_a_row_that_changes_again_is_named_with_another_row():
    again = [json.dumps({"id": 8, "at": 9})]
    assert ids(rows_for_receipt(again, "at", rows([8, 7, 6]), key=["id"])) == {8, 7}
