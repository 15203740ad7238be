"""Source tables drawn from a seed, with every type that a direct copy lists and its odd values."""

import datetime as dt
import json
import struct
import uuid

ROWS = 5200
"""Enough for a direct copy."""

_TEXTS = [
    *("", " ", "  padded  ", "NULL", "null", "\\N", "\\.", "\\", "back\\nslash", "tab\there"),
    *("line\nbreak", "carriage\rreturn", "both\r\nof them", '"', 'say "hi", twice', "it's"),
    *("a,b", "%s :name", "{braces}", "é ß 漢字 🙂", "\x7f\x01", "0", "true", "1e5", "x" * 3000),
]
_NOT_FINITE = ["NaN", "Infinity", "-Infinity"]
_FLOATS = ["0", "-0", "1", "-1", "100", "0.1", "1e-5", "1.5e-7", "1e15", "1e16", "1e22", "1e23"]
_MOMENTS = [
    *("infinity", "-infinity", "1970-01-01 00:00", "1969-12-31 23:59:59.999999"),
    # Clocks go forward or back at these, in one zone or another.
    *("2024-03-31 02:30", "2024-10-27 02:30", "2024-03-10 02:30", "2024-11-03 01:30"),
    *("2024-10-27 00:30", "2024-10-27 01:30", "2000-02-29 12:00:00.000001", "9999-12-30 12:00"),
]
_OBJECTS = [
    *("{}", "[]", "null", '{"b": 1, "a": [1.0, 1.10, 1e2, 1e0, -0.0, 1e-7, null]}'),
    *('{"a":1,   "a":2}', '[12345678901234567890123, 0.1234567890123456789012, "\\u00e9"]'),
]


def _integer(bits):
    edges = [0, -1, 1, 2 ** (bits - 1) - 1, -(2 ** (bits - 1))]
    return edges, lambda draw: draw.randrange(-(2 ** (bits - 1)), 2 ** (bits - 1))


def _text(draw):
    return "".join(draw.choices('ab Z9_,"\\\n\té🙂', k=draw.randrange(9)))


def _double(draw):
    if draw.random() < 0.03:
        return repr(struct.unpack("d", draw.randbytes(8))[0])
    return repr(round(draw.uniform(-1, 1) * 10 ** draw.randrange(-9, 15), draw.randrange(20)))


def _moment(draw):
    first = dt.datetime(1980, 1, 1)  # noqa: DTZ001
    return str(first + dt.timedelta(microseconds=draw.randrange(60 * 365 * 86400 * 10**6)))


def _json(draw):
    value = {_text(draw): [draw.random(), draw.randrange(99), _text(draw), True], "n": {"m": None}}
    return json.dumps(value, ensure_ascii=draw.random() < 0.5)


def _array(item):
    def quoted(value):
        return '"{}"'.format(str(value).replace("\\", "\\\\").replace('"', '\\"'))

    return lambda draw: "{" + ",".join(quoted(item(draw)) for _ in range(draw.randrange(4))) + "}"


_TEXT_LISTS = (["{}", '{"NULL","","a,b","{"}', "[0:1]={a,b}"], _array(_text))

# By type, its odd values and a way to draw an ordinary one.
TYPES = {
    "smallint": _integer(16),
    "integer": _integer(32),
    "bigint": _integer(64),
    "boolean": ([], lambda draw: draw.random() < 0.5),
    "text": (_TEXTS, _text),
    "varchar(3000)": (_TEXTS, _text),
    "char(12)": (["", " a "], _text),
    "mood": (["", "so, so"], lambda draw: draw.choice(["glad", "sad"])),
    "uuid": ([uuid.UUID(int=0)], lambda draw: uuid.UUID(bytes=draw.randbytes(16))),
    "inet": (["::1", "10.0.0.1/8", "::ffff:1.2.3.4"], lambda draw: f"10.1.{draw.randrange(256)}.7"),
    "cidr": (["2001:db8::/32", "10.0.0.1/32"], lambda draw: f"10.{draw.randrange(256)}.0.0/16"),
    "macaddr": ([], lambda draw: draw.randbytes(6).hex()),
    "bytea": (["\\x", "\\x00"], lambda draw: f"\\x{draw.randbytes(draw.randrange(9)).hex()}"),
    "numeric": (
        [*_NOT_FINITE, "0", "0.000", "0.0000000001", "1e30", "1e400", "1.10", "9" * 40 + ".5"],
        lambda draw: f"{draw.uniform(-1e6, 1e6):.{draw.randrange(12)}f}",
    ),
    "numeric(20,4)": (["NaN", "0", "9" * 16 + ".9999"], lambda draw: draw.uniform(-1e9, 1e9)),
    "real": ([*_NOT_FINITE, *_FLOATS, "3.4e38", "1e-45"], lambda draw: draw.uniform(-1e9, 1e9)),
    "double precision": ([*_NOT_FINITE, *_FLOATS, "1.7976931348623157e308", "5e-324"], _double),
    "date": (["infinity", "-infinity", "0001-01-01", "9999-12-31"], lambda d: _moment(d)[:10]),
    "time": (["00:00", "24:00", "23:59:59.999999", "12:00:00.5"], lambda d: _moment(d)[11:]),
    "timestamp": ([*_MOMENTS, "1850-06-01 12:00", "0001-01-02 12:00"], _moment),
    "timestamptz": (_MOMENTS, _moment),
    "json": (_OBJECTS, _json),
    "jsonb": (_OBJECTS, _json),
    "smallint[]": (["{}"], _array(_integer(16)[1])),
    "integer[]": (["{}", "[2:3]={1,2}"], _array(_integer(32)[1])),
    "bigint[]": (["{}"], _array(_integer(64)[1])),
    "text[]": _TEXT_LISTS,
    "varchar[]": _TEXT_LISTS,
}
# target-duckdb fails on these, whichever path the others take.
_JSON_SCALARS = ['"text"', '""', "true", "1.50", "1e400"]
_KEYS = [
    {"id": ("bigint", "n")},
    {"id": ("uuid", "md5(n::text)::uuid")},
    {"Part: %s": ("text", "'it''s :a \\ %' || n % 7"), "id": ("integer", "n")},
]
_EACH_ODD_VALUE = 5


def draw_table(source, draw, name, *, has_json_scalars):
    """Create a table with a column of each type, a key, and `updated_at`."""
    key = draw.choice(_KEYS)
    types = draw.sample(list(TYPES), len(TYPES))
    columns = {f"c{number} {kind.upper()}": kind for number, kind in enumerate(types)}
    rows = [{"n": n} for n in range(ROWS)]
    for column, kind in columns.items():
        odd, ordinary = TYPES[kind]
        odd = [*odd, *(_JSON_SCALARS if "json" in kind and has_json_scalars else ())]
        for row in rows:
            row[column] = None if draw.random() < 0.1 else str(ordinary(draw))
        for value in odd * _EACH_ODD_VALUE:
            draw.choice(rows)[column] = str(value)

    defined = [f'"{column}" {kind}' for column, (kind, _) in key.items()]
    defined += [f'"{column}" {kind}' for column, kind in columns.items()]
    key_names = ", ".join(f'"{column}"' for column in key)
    source.query(
        "DO $$ BEGIN CREATE TYPE mood AS ENUM ('glad', 'sad', '', 'so, so'); "
        "EXCEPTION WHEN duplicate_object THEN END $$; "
        f'CREATE TABLE "{name}" ({", ".join(defined)}, updated_at timestamptz, '
        f"PRIMARY KEY ({key_names}))"
    )
    values = [sql for _, sql in key.values()]
    values += [f"(row ->> '{column}')::{kind}" for column, kind in columns.items()]
    values.append("timestamptz '2024-01-01 00:00+00' + n / 3 * interval '1 min'")
    source.query(
        f'INSERT INTO "{name}" SELECT {", ".join(values).replace("%", "%%")} FROM '
        "jsonb_array_elements(%s) AS each (row), LATERAL (SELECT (row ->> 'n')::int AS n) AS n",
        [json.dumps(rows)],
    )
