import copy
import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import StateLayout, bookmark_of, is_position, merge_deeply

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)
BOOKMARKS = st.dictionaries(st.sampled_from("abcd"), VALUES)


def merge(stored, update, streams=()):
    return StateLayout({name: name for name in streams}).merge(stored, update)


def airbyte(**positions):
    def entry(name, at):
        stream = {"stream_descriptor": {"name": name}, "stream_state": {"at": at}}
        return {"type": "STREAM", "stream": stream}

    return {"airbyte_state": [entry(*position) for position in positions.items()]}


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


@given(BOOKMARKS, BOOKMARKS, st.sampled_from(["", "abcd"]))
def test_mentioned_bookmarks_are_replaced_whole_and_none_is_removed(old, new, streams):
    stored, update = {"bookmarks": old}, {"bookmarks": new}
    before = copy.deepcopy((stored, update))
    assert merge(stored, update, streams) == {"bookmarks": {**old, **new}}
    assert (stored, update) == before


@given(st.dictionaries(st.sampled_from(["a", "b", "bookmarks"]), VALUES | BOOKMARKS))
def test_a_state_is_the_sum_of_its_parts(state):
    assert StateLayout({"a": "a"}).split(state).joined() == state


@pytest.mark.parametrize("update", [{"currently_syncing": None}, {"bookmarks": None}])
def test_a_state_without_positions_removes_none(update):
    stored = {"bookmarks": {"users": 1}, "lsn": 5}
    assert merge({**stored, "currently_syncing": "users"}, update) == stored


@pytest.mark.parametrize("outer", [None, "bookmarks", "cursor"])
def test_an_offset_that_the_tap_has_dropped_does_not_survive(outer):
    paused, done = ({outer: s} if outer else s for s in ({"since": 0, "offset": 2}, {"since": 2}))
    assert merge(paused, done, ["users"]) == done


def test_a_bookmark_is_found_by_its_streams_name_at_any_depth():
    streams, paused, done = ["users", "orders"], {"since": 1, "offset": 500}, {"since": 2}
    for nested in (lambda s: s, lambda s: {"cursors": s}, lambda s: {"bookmarks": {"tenant": s}}):
        merged = merge(nested({"users": paused, "orders": 1}), nested({"users": done}), streams)
        assert merged == nested({"users": done, "orders": 1})


def test_airbyte_states_merge_by_stream_descriptor():
    merged = merge(airbyte(a=1, b=1), {"stream_state": 2, **airbyte(a=2)}, "ab")
    assert merged == {"stream_state": 2, **airbyte(a=2, b=1)}
    assert bookmark_of(merged, "b") == {"at": 1}


@pytest.mark.parametrize(
    ("bookmark", "expected"),
    [
        *[(each, False) for each in (None, {}, [], {"version": 1}, {"a": {"b": None}})],
        ({"partitions": [{"context": {"id": 1}}]}, False),
        ({"partitions": [{"context": {"id": 1}, "replication_key_value": 2}]}, True),
        *[(each, True) for each in (0, "", {"version": 1, "lsn": 0})],
    ],
)
def test_a_taps_notes_on_a_stream_are_no_position(bookmark, expected):
    assert is_position(bookmark) is expected
