"""Tables of awkward types and values, drawn at random for `shop_tap.py`, and damage for them."""

import datetime as dt
import json
import uuid
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple


class Type(NamedTuple):
    schema: dict
    draw: Callable
    """Gives JSON text, so that a number keeps its digits."""
    wrong: str
    """In SQL, a value that is never drawn."""


def _text(random):
    pieces = [
        "a",
        "Zo\u00eb",
        " ",
        "'",
        '"',
        ",",
        "\\",
        "\t",
        "\n",
        "%s",
        "NULL",
        "007",
        "\U0001f600",
    ]
    return json.dumps("".join(random.choices(pieces, k=random.randrange(5))))


def _number(random):
    digits = f"{random.randrange(-(10**16), 10**16)}.{random.randrange(10**4):04}"
    return random.choice([digits, "1.0", "0", "-0.0", "1e-7", "1.5e30", repr(random.random())])


def _integer(random):
    return str(random.choice([0, -1, 2**53 + 1, 2**63 - 1, random.randrange(10**6)]))


def _moment(random):
    moment = dt.datetime(1950, 1, 1) + dt.timedelta(seconds=random.randrange(2**32))  # noqa: DTZ001
    fraction = random.choice(["", ".5", ".000001", ".123456789", ".9999995"])
    return f'"{moment.isoformat()}{fraction}{random.choice(["", "Z", "+02:00", "-09:30"])}"'


def _day(random):
    return f'"{dt.date.fromordinal(random.randrange(700_000, 800_000))}"'


def _clock(random):
    return f'"{random.randrange(24):02}:{random.randrange(60):02}:07{random.choice(["", ".25"])}"'


def _document(random, depth=2):
    def value():
        makers = [_text, _number, _integer, lambda _: random.choice(["true", "null", "[1, []]"])]
        return _document(random, depth - 1) if depth else random.choice(makers)(random)

    names = random.sample(["z", "a", "B b", "\u00e9"], random.randrange(4))
    return "{" + ", ".join(f"{json.dumps(name)}: {value()}" for name in names) + "}"


def _list_of(draw):
    return lambda random: f"[{', '.join(draw(random) for _ in range(random.randrange(4)))}]"


def _string(text_format):
    return {"type": ["string", "null"], "format": text_format}


TYPES = {
    "text": Type({"type": ["string", "null"]}, _text, "'wrong'"),
    "number": Type({"type": ["number", "null"]}, _number, "2.5"),
    "integer": Type({"type": ["integer", "null"]}, _integer, str(2**53)),
    "flag": Type({"type": ["boolean", "null"]}, lambda _: "false", "true"),
    "moment": Type(_string("date-time"), _moment, "'1900-01-01 00:00:00'"),
    "day": Type(_string("date"), _day, "'1900-01-01'"),
    "clock": Type(_string("time"), _clock, "'00:00:00'"),
    "uuid": Type(
        _string("uuid"),
        lambda random: f'"{uuid.UUID(int=random.getrandbits(128))}"',
        f"'{uuid.UUID(int=0)}'",
    ),
    "document": Type({"type": ["object", "null"]}, _document, """'{"wrong": 1}'"""),
    "integers": Type(
        {"type": ["array", "null"], "items": {"type": "integer"}}, _list_of(_integer), "NULL"
    ),
    "texts": Type(
        {"type": ["array", "null"], "items": {"type": "string"}}, _list_of(_text), "NULL"
    ),
}


def draw_table(random, rows=30):
    """A stream whose key `id` counts from 1. Its columns are named for their types."""
    names = random.sample(sorted(TYPES), random.randrange(4, len(TYPES) + 1))

    def field(name):
        is_null = TYPES[name].wrong != "NULL" and random.random() < 0.15
        return f'"{name}": {"null" if is_null else TYPES[name].draw(random)}'

    columns = {"id": {"type": "integer"}} | {name: TYPES[name].schema for name in names}
    records = [f'{{"id": {n + 1}, {", ".join(map(field, names))}}}' for n in range(rows)]
    return {"columns": columns, "rows": records}


def damage(random, warehouse, name, stream):
    """Change, remove and add some rows, and return what `verify` must then say."""
    table, columns = f"{warehouse.schema}{name}", sorted(stream["columns"].keys() - {"id"})
    chosen = random.sample(range(1, len(stream["rows"]) + 1), random.randrange(11))
    cut = random.randrange(len(chosen) + 1)
    changed, removed = sorted(chosen[:cut]), sorted(chosen[cut:])
    added = range(101, 101 + random.randrange(4))
    counts = Counter()
    for key in changed:
        some = random.sample(columns, random.randrange(1, 3))
        counts.update(some)
        values = ", ".join(f'"{column}" = {TYPES[column].wrong}' for column in some)
        warehouse.sql(f"UPDATE {table} SET {values} WHERE id = {key}")
    for key in removed:
        warehouse.sql(f"DELETE FROM {table} WHERE id = {key}")
    for key in added:
        warehouse.sql(f"INSERT INTO {table} (id) VALUES ({key})")
    return {
        "different_keys": [[str(key)] for key in changed],
        "different_columns": dict(counts),
        "missing_keys": [[str(key)] for key in removed],
        "deleted_keys": [[str(key)] for key in added],
        "left_out": {},
    }
