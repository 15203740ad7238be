import copy
import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import (
    Shard,
    StateStrategy,
    merge_bookmarks,
    merge_deeply,
    merge_shard,
    require_own_bookmarks,
    state_for_shards,
)

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)
BOOKMARKS = st.dictionaries(st.sampled_from("abcd"), VALUES)
USERS = Shard("group", 0, frozenset({"users"}))


@pytest.mark.parametrize(
    "number",
    ["1735689600.123456789012345", "123456789012345678901234567890", "1.10", "1E+400", "-0.0"],
)
def test_numbers_keep_their_digits(number):
    text = f'{{"bookmarks": {{"users": [{number}]}}}}'
    assert dump_json(copy.deepcopy(parse_json(text))) == text


def test_decimals_are_written_as_numbers():
    assert dump_json({"at": Decimal("0.12345678901234567890")}) == '{"at": 0.12345678901234567890}'


@given(VALUES, st.sampled_from([None, 2]))
def test_plain_values_are_written_as_the_standard_library_writes_them(value, indent):
    assert dump_json(value, indent=indent) == json.dumps(value, indent=indent)


def test_deep_nesting_is_refused():
    with pytest.raises(ValueError, match="nested"):
        parse_json("[" * 100_000)
    with pytest.raises(ValueError, match="100 levels"):
        dump_json(parse_json("[" * 150 + "]" * 150))


def test_deep_merge_combines_objects_and_replaces_the_rest():
    stored = {"users": {"at": 1, "keep": 1, "parts": [1, 2]}, "orders": 1}
    update = {"users": {"at": 2, "parts": [3]}, "orders": {"at": 1}}
    assert merge_deeply(stored, update) == {
        "users": {"at": 2, "keep": 1, "parts": [3]},
        "orders": {"at": 1},
    }


@given(BOOKMARKS, BOOKMARKS)
def test_mentioned_bookmarks_are_replaced_whole_and_none_is_removed(old, new):
    stored, update = {"bookmarks": old}, {"bookmarks": new}
    before = copy.deepcopy((stored, update))
    assert merge_bookmarks(stored, update) == {"bookmarks": {**old, **new}}
    assert (stored, update) == before


@pytest.mark.parametrize("update", [{"currently_syncing": None}, {"bookmarks": None}])
def test_a_state_without_bookmarks_removes_none(update):
    assert merge_bookmarks({"bookmarks": {"users": 1}}, update)["bookmarks"] == {"users": 1}


def test_only_currently_syncing_is_dropped_when_the_tap_stops_mentioning_it():
    stored = {"bookmarks": {}, "currently_syncing": "users", "lsn": 5, "versions": {"users": 1}}
    assert merge_bookmarks(stored, {"bookmarks": {}, "versions": {"orders": 2}}) == {
        "bookmarks": {},
        "lsn": 5,
        "versions": {"users": 1, "orders": 2},
    }


@pytest.mark.parametrize("streams", [(), {"users", "orders"}])
def test_other_layouts_lose_nothing(streams):
    assert merge_bookmarks({"users": 1, "orders": 1}, {"users": 2}, streams) == {
        "users": 2,
        "orders": 1,
    }
    stored = {"cursors": {"users": 1, "orders": 1}}
    assert merge_bookmarks(stored, {"cursors": {"users": 2}}, streams) == {
        "cursors": {"users": 2, "orders": 1}
    }


def test_stream_names_tell_bookmarks_from_groups_of_them():
    streams = {"users", "orders"}
    paused = {"since": 1, "offset": 500}
    assert merge_bookmarks({"users": paused}, {"users": {"since": 2}}, streams) == {
        "users": {"since": 2}
    }
    stored = {"bookmarks": {"tenant": {"users": paused, "orders": 1}}}
    update = {"bookmarks": {"tenant": {"users": {"since": 2}}}}
    assert merge_bookmarks(stored, update, streams) == {
        "bookmarks": {"tenant": {"users": {"since": 2}, "orders": 1}}
    }


@given(BOOKMARKS, BOOKMARKS, st.frozensets(st.sampled_from("abcd")), st.sampled_from(StateStrategy))
def test_a_shard_changes_only_its_own_bookmarks(old, new, own, strategy):
    merged = merge_shard({"bookmarks": old}, {"bookmarks": new}, Shard("g", 0, own), strategy)
    for name in "abcd":
        replaced = name in own and (name in new or strategy is StateStrategy.REPLACE)
        assert merged["bookmarks"].get(name, ...) == (new if replaced else old).get(name, ...)


def test_shards_are_not_told_which_stream_another_run_was_syncing():
    assert state_for_shards({"bookmarks": {}, "currently_syncing": "orders"}) == {"bookmarks": {}}


@pytest.mark.parametrize(
    ("state", "reason"),
    [({"bookmarks": {}, "lsn": 0}, "the key 'lsn'"), ({"bookmarks": [1]}, "not an object")],
)
def test_state_that_is_not_per_stream_cannot_be_sharded(state, reason):
    with pytest.raises(ConfigurationError, match=reason):
        merge_shard({}, state, USERS, StateStrategy.MERGE)


def test_a_shard_that_moves_only_bookmarks_of_no_stream_is_refused():
    start = {"bookmarks": {"tenant": 1}}
    require_own_bookmarks(start, start, USERS, ())
    require_own_bookmarks(start, {"bookmarks": {"orders": 2}}, USERS, {"users", "orders"})
    with pytest.raises(ConfigurationError, match="'tenant' is not named after a stream"):
        require_own_bookmarks(start, {"bookmarks": {"tenant": 2}}, USERS, {"users", "orders"})
