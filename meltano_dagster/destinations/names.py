"""Tables, engines and database URLs, and the ways in which loaders spell a name."""

from __future__ import annotations

import re
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

FILE_FORMATS = ("parquet", "csv", "json")
NAMES_A_FORMAT = re.compile("|".join(FILE_FORMATS))

_ENGINES = re.compile(
    "postgres|redshift|snowflake|bigquery|duckdb|mssql|sqlserver|sqlite|mysql|clickhouse"
    "|athena|oracle|databricks"
)
_SAME_ENGINE = {"redshift": "postgres", "sqlserver": "mssql"}

# As SQLAlchemy reads one, which is slow to import: a password may hold `/` and `?`.
_URL = re.compile(
    r"(?P<scheme>[\w+]+)://(?:[^:/]*(?::[^@]*)?@(?:[^@/?]*@)*)?"
    r"(?P<server>[^/?]*)(?:/(?P<database>[^?]*))?(?:\?(?P<query>.*))?",
    re.DOTALL,
)


class Table(Struct, frozen=True):
    """Where rows lie, with None for what is not known.

    For files, `engine` is their format, `folder` is their folder as the loader's settings give it,
    and `schema` is the last part of that.
    """

    schema: str | None
    name: str
    database: str | None = None
    engine: str | None = None
    folder: str | None = None

    def __str__(self) -> str:
        return ".".join(filter(None, [self.database, self.schema, self.name]))


class Url(Struct, frozen=True):
    """The parts of a database's URL that say where it leads. None of them is secret."""

    scheme: str
    server: str
    database: str | None

    @classmethod
    def parse(cls, text: str | None) -> Url | None:
        if not (parts := _URL.fullmatch(text or "")):
            return None
        query = dict(parse_qsl(parts["query"] or ""))
        odbc = (pair.partition("=") for pair in query.get("odbc_connect", "").split(";"))
        query |= {name.strip().lower(): value for name, _, value in odbc}
        host = query.get("host") or query.get("server") or parts["server"]
        database = query.get("dbname") or query.get("database") or unquote(parts["database"] or "")
        server = ":".join(filter(None, [host, query.get("port")]))
        return cls(parts["scheme"], server, database or None)


def engine_in(name: str) -> str | None:
    """The first database that a name mentions, as dbt would call it."""
    found = _ENGINES.search(name)
    return _SAME_ENGINE.get(found[0], found[0]) if found else None


def plain(name: str) -> str:
    return re.sub("[.-]", "_", name.lower())


def underscored(name: str) -> str:
    return re.sub("[^a-z0-9_]", "_", name.lower())


def snake_case(name: str) -> str:
    """A name in snake case: `HTTP-ErrorLogs` gives `http_error_logs`."""
    between_words = r"[^\w]+|(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    return re.sub(between_words, "_", name, flags=re.ASCII).lower()


def conformed(name: str) -> str:
    """The Singer SDK's spelling, unless a loader has its own."""
    return without_leading_digit(plain(without_symbols(name).strip()).replace(" ", "_"))


def without_symbols(name: str) -> str:
    return re.sub(r"[^\w\s.-]", "", name, flags=re.ASCII)


def without_leading_digit(name: str) -> str:
    """A name with a leading 0 to 9 turned into a to j, as the Singer SDK does."""
    return re.sub("^[0-9]", lambda digit: "abcdefghij"[int(digit[0])], name)
