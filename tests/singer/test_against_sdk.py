"""Schemas and maps drawn by a seed: our verdict beside what the real Singer SDK sends."""

import json
import random
from fnmatch import fnmatchcase
from functools import partial

import pytest

from meltano_dagster.singer.map_conflicts import malformed
from meltano_dagster.singer.mapping_check import MapMasks
from meltano_dagster.singer.stream_maps import Shape, StreamMaps
from meltano_dagster.singer.unmatched import Evidence
from tests.support.masks import judged, stages

pytestmark = pytest.mark.slow

STREAMS = ["users", "user_logs", "orders", "public-users", "Users", "a[1]"]
KEYS = [*STREAMS, "*", "user*", "*users", "*s", "[uo]*", "?sers", "[!u]*", "people", "u*_*s"]
TEXTS = ["id", "email", "email_address", "ssn", "first name"]
OBJECTS = {"profile": ["phone", "city"], "home": ["street", "geo"]}
NAMES = [*TEXTS, *OBJECTS, "hash", "emial", "profile.phone", "profile__phone", "__else_"]
ALIASES = ["people", "'two words'", "raw-data", "'raw_' + __stream_name__", "__stream_name__[1:]"]
TEXT = {"type": ["string", "null"]}


def draw_stream(dice, name):
    """Its two messages. Each value is the name of its column, so a leak is plain to see."""
    schema, record = {}, {}
    for column in ["id", *dice.sample([*TEXTS[1:], *OBJECTS], dice.randint(1, 5))]:
        schema[column], record[column] = TEXT, column
        if column in OBJECTS:
            inner = dict.fromkeys(OBJECTS[column], TEXT)
            record[column] = {key: key for key in inner}
            if "geo" in inner:
                inner["geo"] = {"type": "object", "properties": {"lat": TEXT}}
                record[column]["geo"] = {"lat": "lat"}
            schema[column] = {"type": "object", "properties": inner}
    return [
        {"type": "SCHEMA", "stream": name, "schema": {"type": "object", "properties": schema}},
        {"type": "RECORD", "stream": name, "record": record},
    ]


def draw_definition(dice):
    if dice.random() < 0.12:
        return dice.choice([None, "__NULL__"])
    definition = {}
    for name in dice.sample(NAMES if dice.random() < 0.4 else TEXTS, dice.randint(0, 3)):
        texts = ["id", "_['id']", "md5(id)", "'redacted'", "self", "record['email']"]
        definition[name] = dice.choice([None, "__NULL__", None, dice.choice(texts)])
    for directive, chance, values in [
        ("__else__", 0.2, [None, "__NULL__"]),
        ("__alias__", 0.15, ALIASES),
        ("__source__", 0.12, KEYS),
        ("__filter__", 0.05, ["id == 'id'"]),
    ]:
        if dice.random() < chance:
            definition[directive] = dice.choice(values)
    return definition


def draw(seed):
    dice = random.Random(seed)
    streams = [draw_stream(dice, name) for name in dice.sample(STREAMS, dice.randint(1, 4))]
    setting = {key: draw_definition(dice) for key in dice.sample(KEYS, dice.randint(1, 4))}
    if dice.random() < 0.1:
        setting["__else__"] = None
    config = {"stream_maps": setting}
    if dice.random() < 0.25:
        config |= {"flattening_enabled": True, "flattening_max_depth": dice.randint(0, 2)}
    return config, streams


def records(through_mapper, config, messages):
    sent = through_mapper(config, messages)
    return sent and [(m["stream"], m["record"]) for m in sent if m["type"] == "RECORD"]


def shape(messages):
    name = messages[0]["stream"]
    return Shape(name, name, messages[0]["schema"]["properties"])


def test_what_we_read_from_a_config_is_what_comes_out(through_mapper):
    compared = 0
    for seed in range(600):
        config, streams = draw(seed)
        maps = StreamMaps(config)
        for messages in () if list(malformed(MapMasks(maps, "", Evidence()))) else streams:
            shapes, is_known = maps.shapes(shape(messages))
            sent = records(through_mapper, config, messages)
            if sent is None or not is_known:
                continue  # The mapper fails and so loads nothing, or it has to be asked.
            # The SDK sends no record that has no column left.
            ours = [(each.name, set(each.properties)) for each in shapes if each.properties]
            assert ours == [(name, set(record)) for name, record in sent], (seed, config)
            compared += 1
    assert compared > 800


def test_once_the_check_passes_no_column_that_a_key_hides_gets_through_unnamed(through_mapper):
    passed = hidden = 0
    for seed in range(1500):
        config, streams = draw(seed)
        setting = config["stream_maps"]
        if judged(stages(StreamMaps(config), listed=setting), list(map(shape, streams))):
            continue
        passed += 1
        for messages in streams:
            name, record = messages[1]["stream"], messages[1]["record"]
            matching = [
                definition
                for key, definition in setting.items()
                if isinstance(definition, dict)
                and (
                    (source := definition.get("__source__", key)) == name
                    or fnmatchcase(name, source)
                )
            ]
            own = [definition for definition in matching if "__source__" not in definition]
            dropped = {c for d in own for c in record if d.get(c, "") in (None, "__NULL__")}
            named = {c for d in matching for c in record if d.get(c) not in (None, "__NULL__")}
            for _, sent in records(through_mapper, config, messages) or ():
                assert not (dropped - named) & sent.keys(), (seed, config)
                hidden += bool(dropped)
    assert passed > 200
    assert hidden > 40


MASKS = [None, "'withheld'", "'n/a'", "'x' * 3", "None", "0", "md5(self)", "_.get('{0}', '')[:1]"]
FIRST_MAPPINGS = [
    {"stream_maps": {}},
    {"stream_maps": {"*": {"__alias__": "'raw_' + __stream_name__"}}},
    {"stream_maps": {"*": {"__alias__": "__stream_name__.title().replace('-', '_')"}}},
    {"stream_maps": {}, "flattening_enabled": True, "flattening_max_depth": 2},
]


def miswritten(dice, name, others):
    """A name with a slip in it, or as it was before the first mapping, or another word for it."""
    slips = [name.upper(), name[:-1], f"{name}s", name.replace("_", "-"), f"public.{name}"]
    return dice.choice([*slips, name.split("_")[-1], name.replace("__", "."), "contact", *others])


def test_no_slip_loads_in_clear_and_no_sound_mask_is_refused(through_mapper):
    def ask(config, name, schema):
        sent = through_mapper(config, [{"type": "SCHEMA", "stream": name, "schema": schema}])
        return [(message["stream"], message["schema"]) for message in sent]

    leaks = 0
    for seed in range(400):
        dice = random.Random(seed)
        streams = [draw_stream(dice, name) for name in dice.sample(STREAMS[:3], 2)]
        first = dice.choice(FIRST_MAPPINGS)
        between = [through_mapper(first, messages) for messages in streams]
        name, record = between[0][1]["stream"], between[0][1]["record"]
        secret = dice.choice(
            [c for c, v in record.items() if c != "id" and isinstance(v, str)] or [0]
        )
        if not secret:
            continue
        # A slip that happens to be another real name is a sound mask of something else.
        real = {name, between[1][1]["stream"], *record}
        key, column = name, secret
        slip = dice.choice(["none", "key", "column"])
        while slip == "key" and key in real:
            key = miswritten(dice, name, [streams[0][0]["stream"]])
        while slip == "column" and column in real:
            column = miswritten(dice, secret, OBJECTS)
        mask = dice.choice(MASKS)
        second = {"stream_maps": {key: {column: mask and mask.format(column)}}}

        chain = stages(StreamMaps(first, partial(ask, first)), StreamMaps(second))
        found = judged(chain, list(map(shape, streams)))
        sent = records(through_mapper, second, between[0]) or ()
        is_leak = any(row.get(secret) == record[secret] for _, row in sent)
        leaks += is_leak
        assert bool(found) == (slip != "none"), (seed, json.dumps([first, second]))
        assert not is_leak or any(streams[0][0]["stream"] in each.streams for each in found), seed
    assert leaks > 150
