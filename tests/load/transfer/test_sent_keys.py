"""The sample of the keys that a loader is sent, and what a confirmed state vouches for."""

import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.load.transfer.sent_keys import SentKeys
from meltano_dagster.singer.block import Block

SCHEMA = {"type": "SCHEMA", "stream": "a", "schema": {}, "key_properties": ["id"]}


def record(key, stream="a", **more):
    return {"type": "RECORD", "stream": stream, "record": {"id": key, **more}}


def state(**offsets):
    return {"type": "STATE", "value": {"bookmarks": offsets}}


def block(messages, more=b""):
    return Block("".join(f"{json.dumps(message)}\n" for message in messages).encode() + more)


def sampled(keys, stream="a", **options):
    expectation = keys.expectation(keys.streams[stream], **options)
    return {json.loads(each)["id"] for each in expectation.records}


@pytest.fixture
def keys():
    with closing(SentKeys(":memory:", None)) as sent:
        yield sent


@given(st.lists(st.lists(st.tuples(st.integers(0, 40), st.booleans()), max_size=30), max_size=8))
def test_a_sample_has_only_keys_that_remain_and_all_of_them_if_they_fit(blocks):
    with closing(SentKeys(":memory:", None, size=10)) as keys:
        keys.observe(block([SCHEMA]))
        remaining, seen = set(), set()
        for changes in blocks:
            keys.observe(
                block(record(k, _sdc_deleted_at="x" if gone else None) for k, gone in changes)
            )
            for key, is_gone in changes:
                (remaining.discard if is_gone else remaining.add)(key)
                seen.add(key)
        sample = sampled(keys)
    assert sample <= remaining
    assert len(sample) <= 10
    assert len(seen) > 10 or sample == remaining


def test_keys_that_repeat_are_all_kept_if_there_are_few_enough(keys):
    keys.observe(block([SCHEMA]))
    for _ in range(4):
        keys.observe(block(map(record, range(9000))))
    assert sampled(keys) == set(range(9000))
    assert not keys.expectation(keys.streams["a"]).is_sample


def test_a_sample_is_spread_over_the_whole_stream(keys):
    keys.observe(block([SCHEMA]))
    for start in range(0, 50_000, 1000):
        keys.observe(block(map(record, range(start, start + 1000))))
    sample = sampled(keys)
    assert len(sample) == 10_000
    assert {0, 49_999} <= sample
    assert all(1500 < sum(key // 10_000 == fifth for key in sample) < 2500 for fifth in range(5))


def test_whole_records_are_the_last_of_their_keys_and_have_the_last_schemas_columns():
    def whole():
        found = keys.whole_records(keys.streams["a"])
        return [json.loads(each)["v"] for each in found.records], found.is_sample

    with closing(SentKeys(":memory:", None, replication_keys={})) as keys:
        keys.observe(block([SCHEMA, *(record(key, v=1) for key in range(200))]))
        assert whole() == ([1] * 200, False)
        for version in (2, 3):
            for start in range(0, 3000, 500):
                keys.observe(block(record(key, v=version) for key in range(start, start + 500)))
        assert whole() == ([3] * 200, True)
        keys.observe(block([SCHEMA | {"schema": {"properties": {"v": {}}}}, record(5000, v=4)]))
        assert whole() == ([4], True)


def test_lines_that_only_a_lenient_parser_takes_are_read_and_others_passed_over(keys):
    odd = [record(1, size=float("nan")), record("\ud800"), {**record(2), "type": "record"}]
    keys.observe(block([SCHEMA, *odd, [], {"type": "RECORD", "stream": "a"}], b"\nnot json\n"))
    assert sampled(keys) == {1, "\ud800", 2}


def test_rows_of_a_version_that_was_replaced_are_not_expected(keys):
    activate = {"type": "ACTIVATE_VERSION", "stream": "a"}
    first, second = ([record(n) | {"version": n}, activate | {"version": n}] for n in (1, 2))
    keys.observe(block([SCHEMA, *first, *second]))
    assert sampled(keys) == {2}


@pytest.mark.parametrize(
    ("confirmed", "a", "b"),
    [
        ({"a": 1}, {1}, set()),
        ({"a": 1, "b": 1}, {1}, {1}),
        ({"a": 2}, {1, 2}, set()),  # As PipelineWise mixes them.
        ({"other": 1}, set(), set()),
    ],
)
def test_a_state_vouches_for_the_records_before_it(keys, confirmed, a, b):
    messages = [record(1), state(a=1), record(1, "b"), state(a=1, b=1), record(2), state(a=2, b=1)]
    keys.observe(block([SCHEMA, SCHEMA | {"stream": "b"}, *messages, record(3), state(a=2, b=1)]))
    for _ in range(2):
        keys.states.confirm({"bookmarks": confirmed})
    assert [sampled(keys, name, before=keys.states.vouched_for(name)) for name in "ab"] == [a, b]


def test_a_key_is_expected_with_the_last_update_that_the_loader_has_vouched_for():
    def versions(**options):
        records = map(json.loads, keys.expectation(keys.streams["a"], **options).records)
        return {each["id"]: each.get("at") for each in records}

    with closing(SentKeys(":memory:", None, size=5, replication_keys={"a": "at"})) as keys:
        keys.observe(block([SCHEMA]))
        assert keys.streams["a"].replication_key is None, "its schema lacks the column"
        schema = SCHEMA | {"schema": {"properties": {"at": {}}}}
        keys.observe(block([schema, *(record(key, at=5) for key in range(100)), state(a=1)]))
        assert set(versions().values()) == {5}
        keys.observe(block(record(key, at=3) for key in range(100)))
        assert versions()[0] == 3
        assert set(versions().values()) == {3}
        assert set(versions(before=100).values()) == {None}


def test_a_column_that_the_loader_fills_itself_shows_no_update():
    schema = {**SCHEMA, "schema": {"properties": {"id": {}, "_sdc_sequence": {}, "_sdc_lsn": {}}}}
    for column, expected in {"_sdc_sequence": None, "_sdc_lsn": "_sdc_lsn"}.items():
        with closing(SentKeys(":memory:", None, replication_keys={"a": column})) as keys:
            keys.observe(block([schema, record(1)]))
            assert keys.expectation(keys.streams["a"]).replication_key == expected
