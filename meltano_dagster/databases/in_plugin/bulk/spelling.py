"""The column types that a direct copy knows, and the SQL that gives what the plugins would store.

A value that the SQL cannot vouch for is *unusual*, and its row goes through the plugins. Every
type here is drawn by the differential test.
"""

from __future__ import annotations

from typing import NamedTuple


class Spelling(NamedTuple):
    """How one type reaches one destination. In its SQL, `{0}` stands for the source's column."""

    stored_as: str
    """The type of the column that the loader makes."""
    sql: str = "{0}"
    unusual: str | None = None


# A cast to text would drop the padding of a `char`, and give an address its mask.
_AS_PRINTED = "CASE WHEN {0} IS NOT NULL THEN concat({0}) END"
# The tap sends null for these.
_NOT_FINITE = "{0} IN ('NaN', 'Infinity', '-Infinity')"
_FINITE = f"CASE WHEN NOT {_NOT_FINITE} THEN {{0}} END"
# Python writes the float 1 as 1.0, up to where it begins to use an exponent.
_FLOAT_AS_DECIMAL = (
    f"CASE WHEN {_NOT_FINITE} THEN NULL WHEN {{0}} = 0 THEN 0.0 "
    "WHEN scale({0}::text::numeric) = 0 AND abs({0}::text::numeric) < 1e16 "
    "THEN {0}::text::numeric + 0.0 ELSE {0}::text::numeric END"
)
# Out here, Python and PostgreSQL may choose different digits for one float.
_EXTREME_FLOAT = f"NOT {_NOT_FINITE} AND {{0}} <> 0 AND abs({{0}}) NOT BETWEEN 1e-307 AND 9e15"
# Before PostgreSQL 14 a decimal cannot be infinite, nor be compared with such a literal.
_DECIMAL = "nullif({0}, 'NaN')"
HUGE_OR_NAN = "{0} NOT BETWEEN -1e308 AND 1e308"
_HUGE_DECIMAL = HUGE_OR_NAN + " AND {0} <> 'NaN'"
_NOT_A_PYTHON_TIME = "({0} < '0001-01-01' OR {0} >= '10000-01-01') AND isfinite({0})"
_DATE = "CASE {0} WHEN 'infinity' THEN '9999-12-31' WHEN '-infinity' THEN '0001-01-01' ELSE {0} END"
_MOMENT = (
    "CASE {0} WHEN 'infinity' THEN timestamptz '9999-12-31 23:59:59.999999+00' AT TIME ZONE {zone} "
    "WHEN '-infinity' THEN timestamptz '0001-01-01 00:00+00' AT TIME ZONE {zone} ELSE %s END"
)
# The tap takes a time with no zone for UTC.
_TIMESTAMP = _MOMENT % "({0} AT TIME ZONE 'UTC') AT TIME ZONE {zone}"
_INSTANT = _MOMENT % "{0} AT TIME ZONE {instant_zone}"
_JSON_KIND = "%s_typeof({0})"
_HUGE_JSON = f"CASE WHEN {_JSON_KIND} = 'number' THEN abs({{0}}::text::numeric) > 1e308 END"
# target-duckdb writes these without their JSON quoting.
_JSON_SCALAR = f"{_JSON_KIND} IN ('string', 'number', 'boolean')"
_NOT_A_PLAIN_LIST = (
    "CASE WHEN array_ndims({0}) > 1 OR array_lower({0}, 1) <> 1 THEN true "
    "ELSE array_position({0}, NULL) IS NOT NULL END"
)


def _alike(
    in_postgres: str, in_duckdb: str, sql: str = "{0}", unusual: str | None = None
) -> dict[str, Spelling]:
    return {
        "postgresql": Spelling(in_postgres, sql, unusual),
        "duckdb": Spelling(in_duckdb, sql, unusual),
    }


def _float(unusual: str | None) -> dict[str, Spelling]:
    return {
        "postgresql": Spelling("numeric", _FLOAT_AS_DECIMAL, unusual),
        "duckdb": Spelling("DOUBLE", _FINITE),
    }


def _json(name: str) -> dict[str, Spelling]:
    return {
        "postgresql": Spelling("jsonb", "coalesce({0}::jsonb, 'null')", _HUGE_JSON % name),
        "duckdb": Spelling("JSON", unusual=_JSON_SCALAR % name),
    }


def _array(in_postgres: str) -> dict[str, Spelling]:
    return {
        "postgresql": Spelling(in_postgres, unusual=_NOT_A_PLAIN_LIST),
        "duckdb": Spelling("JSON", "to_json({0})", _NOT_A_PLAIN_LIST),
    }


_NAIVE = "timestamp without time zone"

# By the source's name for a type, and then by the destination's dialect.
SPELLINGS = {
    **dict.fromkeys(("smallint", "integer", "bigint"), _alike("bigint", "HUGEINT")),
    **dict.fromkeys(("text", "character varying", "enum"), _alike("text", "VARCHAR")),
    **dict.fromkeys(("uuid", "cidr", "macaddr"), _alike("text", "VARCHAR")),
    **dict.fromkeys(("character", "inet"), _alike("text", "VARCHAR", _AS_PRINTED)),
    **dict.fromkeys(("smallint[]", "integer[]", "bigint[]"), _array("bigint[]")),
    **dict.fromkeys(("text[]", "character varying[]"), _array("text[]")),
    "boolean": _alike("boolean", "BOOLEAN"),
    "numeric": _alike("numeric", "DOUBLE", _DECIMAL, _HUGE_DECIMAL),
    "real": _float(None),
    "double precision": _float(_EXTREME_FLOAT),
    "bytea": _alike("text", "VARCHAR", "encode({0}, 'hex')"),
    "date": _alike("date", "VARCHAR", _DATE, _NOT_A_PYTHON_TIME),
    "time without time zone": _alike("time without time zone", "TIME", unusual="{0} = '24:00'"),
    _NAIVE: _alike(_NAIVE, "TIMESTAMP", _TIMESTAMP, _NOT_A_PYTHON_TIME),
    "timestamp with time zone": _alike(_NAIVE, "TIMESTAMP", _INSTANT, _NOT_A_PYTHON_TIME),
    "json": _json("json"),
    "jsonb": _json("jsonb"),
}

# With `use_copy`, target-postgres makes a float of each decimal.
_ROUNDED_DECIMAL = Spelling(
    "numeric",
    _FLOAT_AS_DECIMAL.replace("{0}", "{0}::float8"),
    "{0} NOT IN ('NaN', 0) AND abs({0}) NOT BETWEEN 1e-307 AND 9e15",
)


def spelling_of(kind: str, dialect: str) -> Spelling:
    """The dialect `postgresql-copy` is that of target-postgres with `use_copy`."""
    if (kind, dialect) == ("numeric", "postgresql-copy"):
        return _ROUNDED_DECIMAL
    return SPELLINGS[kind][dialect.removesuffix("-copy")]
