"""A value that was sent against one that is stored, for each type and each habit of a loader."""

import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from meltano_dagster.databases.in_plugin.keys import Column
from meltano_dagster.databases.in_plugin.values import (
    DIFFERENT,
    EMPTIED,
    EQUAL,
    ESCAPED,
    MOVED,
    NOT_FINITE,
    OFFSET_DROPPED,
    ROUNDED,
    UNKNOWN,
    Habits,
    judge_of,
    parse_json,
)

EXACT, LOSSY = Habits(), Habits(is_lossy=True)
COPYING = Habits(has_floats=True)
BERLIN = Habits(ZoneInfo("Europe/Berlin"))
SQLITE, UNTESTED = Habits(is_untyped=True), Habits(is_lossy=True, is_tested=False)
UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"


@pytest.mark.parametrize(
    ("type_name", "sent", "stored", "habits", "verdict"),
    [
        ("numeric", "1.0", "1", EXACT, EQUAL),
        ("numeric", '"1.50"', "1.5", EXACT, EQUAL),
        ("numeric", "1.23", "1.2", EXACT, DIFFERENT),
        ("numeric", "1234567890123456.7891", "1234567890123456.8", EXACT, DIFFERENT),
        ("numeric", "1234567890123456.7891", "1234567890123456.8", LOSSY, ROUNDED),
        ("numeric(6,2)", "1.005", "1.01", EXACT, ROUNDED),
        ("numeric(6,2)", "1.01", "1.02", EXACT, DIFFERENT),
        ("NUMBER", "1.005", Decimal("1.01"), UNTESTED, ROUNDED),
        ("bigint", str(2**53 + 1), 2**53, LOSSY, DIFFERENT),
        ("DOUBLE", "0.1", 0.1, LOSSY, EQUAL),
        ("DOUBLE", "1234567890123456.7891", 1234567890123456.8, LOSSY, ROUNDED),
        ("DOUBLE", "0.3", 0.30000000000000004, LOSSY, DIFFERENT),
        ("FLOAT", "0.1", 0.10000000149011612, EXACT, EQUAL),
        ("real", "0.123456789", 0.12345679, EXACT, ROUNDED),
        ("DOUBLE", "NaN", float("nan"), EXACT, EQUAL),
        ("numeric", "NaN", None, EXACT, NOT_FINITE),
        ("numeric", "1", "NaN", EXACT, DIFFERENT),
        ("numeric", "0", None, LOSSY, DIFFERENT),
        ("numeric", "null", "0", LOSSY, DIFFERENT),
        ("numeric", '"many"', None, EXACT, UNKNOWN),
        ("BOOLEAN", "true", 1, SQLITE, EQUAL),
        ("boolean", "false", None, LOSSY, DIFFERENT),
        ("uuid", f'"{UUID.upper()}"', UUID, EXACT, EQUAL),
        ("CHAR(32)", f'"{UUID}"', UUID.replace("-", ""), SQLITE, EQUAL),
        ("text", '""', None, LOSSY, EMPTIED),
        ("text", '""', None, EXACT, DIFFERENT),
        ("text", '"a"', "A", EXACT, DIFFERENT),
        ("text", '"a"', "a ", EXACT, DIFFERENT),
        ("character(3)", '"a"', "a  ", EXACT, EQUAL),
        ("text", '"007"', "7", LOSSY, DIFFERENT),
        ("text", r'"a\tb"', r"a\tb", LOSSY, ESCAPED),
        ("text", r'"a\u0000"', "a\ufffd", EXACT, ESCAPED),
        ("text", "1.50", "1.5", LOSSY, EQUAL),
        ("text", "1", "one", LOSSY, DIFFERENT),
        ("VARCHAR", '["a"]', "['a']", SQLITE, UNKNOWN),
        ("numeric", "0.12345678901234567891", "0.12345678901234568", COPYING, ROUNDED),
        ("text", "true", "True", LOSSY, EQUAL),
        ("text", '{"a": 1, "b": 2}', '{"b":2,"a":1.0}', EXACT, EQUAL),
        ("text", '"2024-07-01T10:00:00Z"', "2024-07-01 10:00:00+00", EXACT, EQUAL),
        ("timestamp", '"2024-07-01T12:00:00+02:00"', "2024-07-01 10:00:00", EXACT, EQUAL),
        ("timestamp", '"2024-07-01T12:00:00+02:00"', "2024-07-01 12:00:00", LOSSY, OFFSET_DROPPED),
        ("timestamp", '"2024-07-01T10:00:00"', "2024-07-01 12:00:00", BERLIN, MOVED),
        ("timestamp", '"2024-01-01T10:00:00Z"', "2024-01-01 11:00:00", BERLIN, MOVED),
        ("timestamp", '"2024-01-01T10:00:00Z"', "2024-01-01 12:00:00", BERLIN, DIFFERENT),
        ("timestamp", '"2024-07-01T10:00:00Z"', "2024-07-01 12:00:00", EXACT, DIFFERENT),
        ("timestamp", '"2024-07-01T10:00:00Z"', "2024-07-01 12:00:00", UNTESTED, UNKNOWN),
        ("timestamp", '"2024-07-01T10:00:00Z"', "2024-07-01 10:00:00.000001", EXACT, DIFFERENT),
        ("timestamp", '"2024-07-01T10:00:00.9999995Z"', "2024-07-01 10:00:01", EXACT, ROUNDED),
        ("timestamp(0)", '"2024-07-01T10:00:00.4Z"', "2024-07-01 10:00:00", EXACT, ROUNDED),
        ("timestamp", '"9999-12-31T23:59:59Z"', "10000-01-01 00:59:59", BERLIN, UNKNOWN),
        ("timestamp", '"0000-00-00 00:00:00"', None, EXACT, UNKNOWN),
        ("timestamptz", '"2024-07-01T10:00:00Z"', "2024-07-01 12:00:00+02", BERLIN, EQUAL),
        ("timestamptz", '"2024-07-01T10:00:00"', "2024-07-01 10:00:00+02", BERLIN, MOVED),
        ("timestamptz", '"2024-07-01T10:00:00Z"', "2024-07-01 10:00:00+02", BERLIN, DIFFERENT),
        ("date", '"2024-07-01T00:00:00Z"', dt.date(2024, 7, 1), EXACT, EQUAL),
        ("date", '"2024-07-01T23:00:00Z"', "2024-07-01", EXACT, ROUNDED),
        ("date", '"2024-07-01"', "2024-07-02", BERLIN, DIFFERENT),
        ("time", '"10:00:00.5"', "10:00:00.500000", EXACT, EQUAL),
        ("time", '"10:00:00+02:00"', "10:00:00", EXACT, OFFSET_DROPPED),
        ("time", '"10:00:00"', "11:00:00", BERLIN, DIFFERENT),
        ("jsonb", '{"a": [1.0, null], "b": "x"}', '{"b": "x", "a": [1, null]}', EXACT, EQUAL),
        ("jsonb", "null", "null", EXACT, EQUAL),
        ("jsonb", "{}", None, LOSSY, DIFFERENT),
        ("jsonb", "[1, 2]", "[2, 1]", EXACT, DIFFERENT),
        ("jsonb", "[true]", "[1]", EXACT, DIFFERENT),
        ("jsonb", '["1"]', "[1]", EXACT, DIFFERENT),
        ("jsonb", '{"a": null}', "{}", EXACT, DIFFERENT),
        ("jsonb", '{"a": ""}', '{"a": null}', LOSSY, DIFFERENT),
        ("JSON", "[0.12345678901234567891]", "[0.12345678901234568]", LOSSY, ROUNDED),
        ("JSON", r'"{\"a\": 1}"', '{"a": 1}', LOSSY, EQUAL),
        ("text[]", '["a", 1, null]', '["a","1",null]', EXACT, EQUAL),
        ("bigint[]", "[1]", "[2]", EXACT, DIFFERENT),
    ],
)
def test_the_verdict(type_name, sent, stored, habits, verdict):
    judge = judge_of(Column.of("c", type_name), habits)
    assert judge.verdict(parse_json(sent), stored) == verdict


@pytest.mark.parametrize("type_name", ["bytea", "interval", "vector(3)", "point", ""])
def test_a_type_that_cannot_be_compared_exactly_has_no_judge(type_name):
    assert judge_of(Column.of("c", type_name), EXACT) is None
