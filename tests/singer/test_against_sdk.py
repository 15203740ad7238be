"""Schemas and maps drawn by a seed: our prediction beside what the real Singer SDK sends."""

import random
from fnmatch import fnmatchcase
from itertools import product

import pytest

from meltano_dagster.singer.mapping_check import MappingCheck, malformed
from meltano_dagster.singer.stream_maps import Shape, StreamMaps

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
    return Shape.of(messages[0]["stream"], messages[0]["schema"])


def test_we_predict_the_streams_and_columns_that_come_out(through_mapper):
    compared = 0
    for seed in range(600):
        config, streams = draw(seed)
        maps = StreamMaps(config)
        for messages in () if list(malformed(maps)) else streams:
            if (sent := records(through_mapper, config, messages)) is None:
                continue  # The mapper fails, and so loads nothing.
            # The SDK sends no record that has no column left.
            ours = [
                (s.name, set(s.properties)) for s in maps.shapes(shape(messages)) if s.properties
            ]
            assert ours == [(name, set(record)) for name, record in sent], (seed, config)
            compared += 1
    assert compared > 1000


def test_we_predict_which_objects_are_flattened(through_mapper):
    profile = {"type": "object", "properties": {"phone": TEXT}}
    nullable, null = {**profile, "type": ["null", "object"]}, {"type": "null"}
    schemas = [profile, nullable, {"type": "object"}, {}]
    schemas += [{"anyOf": choices} for choices in ([profile, null], [null, profile], [nullable])]
    values = ["profile", "_['profile']", "id", "str(profile)", "'redacted'", "md5(id)", None]
    rules = [*product(("profile", "id", "new"), values), ("new", "record")]
    rules += [("profile", "self"), ("profile", "{'phone': md5(id)}")]
    record, compared = {"id": "1", "profile": {"phone": "555"}}, 0
    cases = list(product(schemas, rules, rules, ({}, {"__else__": None})))
    for schema, first, second, rest in random.Random(0).sample(cases, 2000):
        setting = {"users": dict([first, second]) | rest}
        config = {"stream_maps": setting, "flattening_enabled": True, "flattening_max_depth": 1}
        users = {"type": "object", "properties": {"id": TEXT, "profile": schema}}
        messages = [
            {"type": "SCHEMA", "stream": "users", "schema": users},
            {"type": "RECORD", "stream": "users", "record": record},
        ]
        for _, sent in records(through_mapper, config, messages) or ():
            [ours] = StreamMaps(config).shapes(shape(messages))
            assert set(ours.properties) == set(sent), (schema, setting)
            compared += 1
    assert compared > 1500


def test_once_the_check_passes_no_column_that_a_key_hides_gets_through_unnamed(through_mapper):
    passed = hidden = 0
    for seed in range(1500):
        config, streams = draw(seed)
        setting = config["stream_maps"]
        check = MappingCheck(StreamMaps(config))
        faults = [f for messages in streams for f in check.add(shape(messages))]
        if any(f.is_fatal for f in [*faults, *malformed(check.maps), *check.verdict()]):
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
