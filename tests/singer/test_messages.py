import json
import random
from collections import Counter

import pytest

from meltano_dagster.processes.pipes import DataOutlet
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.messages import RequestCount, Tally

STREAMS = ["users", "users2", "a/b", 'quo"te', "back\\slash", "é😀", "tab\t", "", "RECORD"]
DECOY = {"type": "RECORD", "stream": "users", "record": {}}


def spelt(value, dice, wildness):
    """JSON with its keys in any order, and any spacing and escaping."""

    def space():
        return dice.choice(["", " ", "\t ", "\r"]) if dice.random() < wildness else ""

    if isinstance(value, dict):
        items = list(value.items())
        if dice.random() < wildness:
            dice.shuffle(items)
        pairs = (f"{spelt(k, dice, wildness)}:{spelt(v, dice, wildness)}" for k, v in items)
        return f"{space()}{{{','.join(pairs)}}}{space()}"
    text = json.dumps(value, ensure_ascii=dice.random() < wildness)
    if isinstance(value, str) and value[:1].isascii() and dice.random() < wildness / 2:
        escaped = "".join(f"\\u{ord(first):04x}" for first in value[:1])
        text = f'"{escaped}{json.dumps(value[1:])[1:]}'.replace("/", "\\/")
    return f"{space()}{text}{space()}"


@pytest.mark.parametrize("seed", range(60))
def test_counts_are_exact_for_any_spelling_and_any_block_boundary(seed):
    dice = random.Random(seed)
    wildness, restlessness = dice.choice([0, 0.02, 0.5]), dice.choice([0.02, 0.9])
    expected, sizes, lines, stream = Counter(), Counter(), [], "users"
    for _ in range(300):
        stream = dice.choice(STREAMS) if dice.random() < restlessness else stream
        kind = dice.choice(["RECORD"] * 20 + ["SCHEMA", "STATE", "ACTIVATE_VERSION", "blank"])
        body = dice.choice([DECOY, {"text": f"\n{json.dumps(DECOY)}\n"}, {"text": "\u2028"}])
        message = {"type": kind, "stream": stream, "value" if kind == "STATE" else "record": body}
        lines.append("" if kind == "blank" else spelt(message, dice, wildness))
        expected[stream] += kind == "RECORD"
        sizes[stream] += len(lines[-1].encode()) + 1 if kind == "RECORD" else 0
    data = "\n".join(lines).encode()

    tally, passed = Tally(), []
    outlet = DataOutlet("tap", lambda block: (tally.observe(block), passed.append(block)))
    with open(outlet.writer, "wb", buffering=0, closefd=False) as pipe:
        position = 0
        while position < len(data):
            position += pipe.write(data[position : position + dice.choice([1, 7, 300, 4000])])
            outlet.read()
    outlet.deliver_rest()
    outlet.close()
    assert tally.rows == +expected
    assert {name: tally.flows[name].bytes for name in tally.rows} == +sizes
    assert b"".join(passed).rstrip(b"\n") == data.rstrip(b"\n")


@pytest.mark.parametrize("value", ["9" * 5000, "1e999", "NaN", '"raw\ttab"', "[" * 200 + "]" * 200])
def test_a_record_counts_whatever_it_holds(value):
    tally = Tally()
    tally.observe(f'{{"record": {{"a": {value}}}, "stream": "s", "type": "RECORD"}}\n'.encode())
    assert tally.rows == {"s": 1}


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ({"since": 1}, {"since": 1}),
        ({"type": "STATE", "value": {"since": 1}}, {"since": 1}),
        ({"bookmarks": {"a": 1}, "batch": 2}, {"bookmarks": {"a": 1}, "batch": 2}),
        ({"since": 1, "rows": 2}, None),
        ({"bookmarks": 3}, None),
        ({"type": "RECORD", "stream": "s", "record": {}}, None),
    ],
)
def test_a_confirmed_state_is_told_from_other_json(line, state):
    tally = Tally()
    tally.observe(b'{"type": "STATE", "value": {"since": 1, "until": 2}}\n')
    assert tally.confirmed_state(json.dumps(line).encode()) == state


def test_interleaved_blocks_count_exactly_when_the_streams_in_them_change():
    def block(streams):
        records = ({"type": "RECORD", "stream": name, "record": {}} for name in streams)
        return b"".join(json.dumps(record).encode() + b"\n" for record in records)

    blocks = ["abab", "baab", "bb", "abc", "cab", "abcdefgh", "hgfedcba", "a"]
    tally = Tally()
    for streams in blocks:
        tally.observe(block(streams))

    assert tally.rows == Counter("".join(blocks))


def test_a_type_may_be_written_in_any_case():
    tally = Tally()
    tally.observe(b'{"type": "record", "stream": "users", "record": {}}\n')
    tally.observe(b'{"type": "State", "value": {"users": 1}}\n')

    assert tally.rows == {"users": 1}
    assert tally.confirmed_state(b'{"users": 1}') == {"users": 1}


def test_a_state_that_is_no_object_counts_as_never_confirmed():
    tally = Tally()
    tally.observe(b'{"type": "STATE", "value": [1, 2]}\n')

    assert tally.confirmed_state(b"[1, 2]") is None
    assert not tally.ends_with(None)


def test_a_schema_keeps_its_numbers():
    schema = {"properties": {"code": {"maxLength": 255, "multipleOf": 0.01}}}
    tally = Tally()
    tally.observe(json.dumps({"type": "SCHEMA", "stream": "s", "schema": schema}).encode() + b"\n")

    assert tally.schemas == {"s": schema}


def test_a_state_that_the_loader_rounded_is_still_the_last():
    tally = Tally()
    tally.observe(b'{"type": "STATE", "value": {"at": 1.10}}\n')

    assert tally.ends_with(tally.confirmed_state(b'{"at": 1.1}'))
    assert not tally.ends_with({"at": 1.2})


def test_only_activations_are_taken_out_however_they_are_spelt():
    kept = b'{"type": "RECORD", "stream": "s", "record": {"type": "ACTIVATE_VERSION"}}\nnot JSON\n'
    spellings = [
        b'{"type": "ACTIVATE_VERSION", "stream": "s", "version": 1}\n',
        b'{"version":1,"stream":"s","type":"activate\\u005fversion"}\r\n',
    ]
    assert Block(kept.join(spellings) + kept).without("ACTIVATE_VERSION").data == 2 * kept


def test_a_wait_belongs_to_the_stream_that_it_was_for():
    def message(kind, stream):
        return json.dumps({"type": kind, "stream": stream, "value": {}}).encode() + b"\n"

    blocks = {
        100: [("SCHEMA", "a")],
        103: [("RECORD", "a")],
        104: [("STATE", None), ("SCHEMA", "b")],
        110: [("STATE", None)],
        112: [("SCHEMA", "c"), ("RECORD", "c")],
        116: [("RECORD", "c"), *[("RECORD", "d")] * 3],
    }
    tally = Tally(iter(blocks).__next__)
    for messages in blocks.values():
        tally.observe(b"".join(message(*each) for each in messages))

    seconds = {name: flow.seconds for name, flow in tally.flows.items()}
    assert seconds == {"a": 4, "b": 6, "c": 3, "d": 3}


def test_requests_are_counted_once_in_each_form_of_metric():
    def metric(name, value, **tags):
        return {"type": "timer", "metric": f"http_request_{name}", "value": value, "tags": tags}

    lines = [
        *[f"METRIC: {json.dumps(metric('duration', 0.2, endpoint='/x', stream='sdk'))}"] * 2,
        f"METRIC: {json.dumps(metric('count', 2, stream='sdk'), separators=(',', ':'))}",
        f"INFO METRIC: {json.dumps(metric('duration', 3, endpoint='classic'))}",
        f"INFO METRIC: {metric('count', 7, stream='early')}",
        json.dumps({"event": f"METRIC: {json.dumps(metric('count', 4, stream='nested'))}"}),
        "the http_request_count is not a metric here",
    ]
    requests = RequestCount()
    requests.observe("\n".join(lines))

    names = ["sdk", "classic", "early", "nested", "other"]
    assert [requests.of([name]) for name in names] == [2, 1, 7, 4, None]
    assert requests.of(None) == 14
