import pytest

from meltano_dagster.load.state_policy import StatePolicy


def hold(stored):
    return StatePolicy(stored, held=frozenset({"orders"}), sent=frozenset({"users"}))


@pytest.mark.parametrize(
    ("stored", "confirmed", "saved"),
    [
        (
            {"bookmarks": {"orders": 1}},
            {"bookmarks": {"users": 2, "orders": {}}, "version": 2},
            {"bookmarks": {"users": 2, "orders": 1}, "version": 2},
        ),
        ({}, {"bookmarks": {"users": 2, "orders": 2}}, {"bookmarks": {"users": 2}}),
        ({"orders": 1}, {"users": 2, "orders": 2}, {"users": 2, "orders": 1}),
        ({"last_synced": 1}, {"last_synced": 2}, {"last_synced": 1}),
        ({}, {"last_synced": 2, "users_at": 2}, {"users_at": 2}),
        ({}, {"streams": [{"name": "users"}]}, {"streams": [{"name": "users"}]}),
    ],
)
def test_what_a_subset_may_save(stored, confirmed, saved):
    assert hold(stored).saved(confirmed) == saved


def test_a_tap_is_not_told_to_resume_in_a_stream_that_is_left_out():
    assert hold({}).given({"currently_syncing": "orders", "n": 1}) == {"n": 1}
    assert hold({}).given({"currently_syncing": "users"}) == {"currently_syncing": "users"}
