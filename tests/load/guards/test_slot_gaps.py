"""Whether a slot has every change since its streams' bookmarks."""

import pytest

from meltano_dagster.databases.slots import SlotStatus
from meltano_dagster.load.capture.slot_reading import positions_in
from meltano_dagster.load.guards.slots import gap_in


@pytest.mark.parametrize(
    ("bookmarks", "code"),
    [
        ([], None),
        ([50, 50], None),
        ([40, 60], None),
        ([100], None),
        ([40, 49], "slot-ahead"),
        ([101], "bookmark-ahead-of-log"),
    ],
)
def test_the_newest_bookmark_must_lie_between_the_slot_and_the_end_of_the_log(bookmarks, code):
    status = SlotStatus(restart=30, confirmed=50, end_of_log=100, is_lost=False)
    refusal = gap_in("slot", status, bookmarks, ["a", "b"])
    assert (refusal and refusal.code) == code


def test_a_bookmark_of_another_replication_method_is_no_position():
    bookmarks = {
        "logged": {"replication_key": "_sdc_lsn", "replication_key_value": 5},
        "with_no_key": {"replication_key": None, "replication_key_value": 6},
        "by_id": {"replication_key": "id", "replication_key_value": 7},
        "begun": {"starting_replication_value": None},
    }
    found = positions_in({"bookmarks": bookmarks}, [*bookmarks, "new"])
    assert found == {"logged": 5, "with_no_key": 6}
