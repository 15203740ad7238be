"""The policy on states that the model's taps never send, as real taps do."""

import pytest
from msgspec.structs import replace

from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state import StateLayout, StateStrategy
from meltano_dagster.singer.state_policy import OneOff, StatePolicy, StoredState

BOTH = frozenset({"orders", "users"})
ORDERS, USERS = frozenset({"orders"}), frozenset({"users"})
KNOWN = Lineage(known=BOTH)
FAMILY = Lineage({"users": ORDERS}, BOTH)


def marks(**bookmarks):
    return {"bookmarks": bookmarks}


def policy(stored, running=BOTH, **options):
    stored = stored if isinstance(stored, StoredState) else StoredState(stored)
    layout, left_out = StateLayout({name: name for name in BOTH}), BOTH - running
    return StatePolicy(stored, layout, running, left_out, strategy=StateStrategy.MERGE, **options)


def reached(policy, *states):
    progress = policy.progress()
    for state in states:
        progress = progress.after(state)
    return progress.state


def succeeded(policy, *states):
    stored = policy.before_sending(policy.stored) if policy.is_refresh else policy.stored
    return policy.after_success(stored, reached(policy, *states), states[-1])


@pytest.mark.parametrize(
    ("paused", "done"),
    [
        ({"offset": 2}, {"offset": None}),
        ({"cursor": {"offset": 2}}, {"cursor": {}}),
        (marks(users={"offset": 2}), marks()),
        (marks(orders={"at": 1}, users={"offset": 2}), marks(orders={"at": 1})),
        (marks(account={"at": 0}, page={"offset": 2}), marks(account={"at": 2})),
    ],
)
def test_a_refresh_keeps_no_offset_that_the_tap_has_cleared(paused, done):
    refresh = policy(paused, full_refresh=True)
    assert succeeded(refresh, paused, done).state == (done if done != marks() else {})


def test_a_subset_keeps_no_offset_that_the_tap_has_removed():
    subset, done = (
        policy(marks(orders={"at": 1}, users={"offset": 2}), USERS),
        marks(orders={"at": 1}),
    )
    assert succeeded(subset, done) == StoredState(done)


def test_a_tap_may_repeat_its_state_and_then_send_only_what_changed():
    old = marks(orders={"at": 1}, users={"at": 1}, gone={"at": 1})
    changes = [marks(orders={"at": 2}), marks(orders={"at": 3}), marks(users={"at": 2})]
    new = marks(orders={"at": 3}, users={"at": 2}, gone={"at": 1})
    assert reached(policy(old), old, *changes) == new
    assert succeeded(policy(old, full_refresh=True), *changes).state == new


def test_a_key_that_stays_the_same_holds_no_subset_back():
    old, new = ({"format": 2, **marks(orders={"at": at}, users={"at": 1})} for at in (1, 2))
    assert succeeded(policy(old, ORDERS), new) == StoredState(new)


@pytest.mark.parametrize("lineage", [Lineage(), KNOWN])
@pytest.mark.parametrize(
    "shared",
    [
        lambda at, own: {"lsn": at, **marks(**own)},
        lambda at, own: marks(synced=at, **own),
        lambda at, own: marks(account={"at": at}, **own),
    ],
)
def test_lost_rows_put_back_a_position_that_lies_beside_the_streams_own(shared, lineage):
    old, new = (shared(at, {name: {"seen": at} for name in BOTH}) for at in (1, 2))
    assert policy(old, lineage=lineage).reverted(new, ["users"]) == old


def test_resyncing_a_table_that_has_no_bookmark_forgets_no_other_tables():
    stored = marks(orders={"at": 1}, dropped={"at": 1})
    resync = policy(stored, lineage=KNOWN, resync=USERS)
    assert resync.given() == marks(orders={"at": 1})


def test_a_resync_is_not_skipped_on_the_way_to_the_stream_that_was_being_read():
    stored = {"currently_syncing": "users", **marks(orders={"at": 1}, users={"at": 1})}
    assert policy(stored, resync=ORDERS).given() == marks(users={"at": 1})


@pytest.mark.parametrize("place", ["is_elsewhere", "is_branch"])
def test_a_refresh_of_another_place_that_fails_is_finished_there_by_any_kind_of_run(place):
    one_off, state = OneOff("1", "scratch", **{place: True}), marks(orders=1, users=1)
    stored = succeeded(policy(state, one_off=one_off), state)
    stored = policy(stored, USERS, one_off=one_off, full_refresh=True).before_sending(stored)
    assert policy(stored, one_off=one_off).given() == marks(orders=1)
    assert stored.state == state


@pytest.mark.parametrize(
    ("state", "lineage", "is_late"),
    [
        (marks(orders={"at": 1}, synced=1), Lineage(), True),
        (marks(orders={"at": 1}, gone={"at": 1}), Lineage(), False),
        (marks(orders=1, gone=1), Lineage(), False),
        ({"synced": 1, **marks(orders={"at": 1}, users={"at": 1})}, Lineage(), True),
        (marks(orders={"at": 2}, users={"at": 1}), FAMILY, True),
        (marks(orders={"at": 2}, users={"at": 1}), KNOWN, False),
    ],
)
def test_a_newcomer_starts_anew_only_if_others_may_have_moved_its_position(state, lineage, is_late):
    assert bool(policy(state, lineage=lineage).would_skip_rows(USERS)) is is_late


def test_a_parent_and_a_child_that_come_back_together_have_missed_nothing():
    both = policy(marks(orders={"at": 1}, users={"at": 1}), lineage=FAMILY)
    assert not replace(both, left_out=frozenset({"other"})).would_skip_rows(BOTH)
