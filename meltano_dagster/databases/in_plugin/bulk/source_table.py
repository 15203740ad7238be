"""One stream at the source: the tap's own query, and the SQL that a direct copy makes of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..database import quoted
from ..keys import CannotLookError
from ..tap import Tap, as_json
from .spelling import HUGE_OR_NAN, SPELLINGS, Spelling, spelling_of

Json = dict[str, Any]

_OLDEST_SERVER = 120000
_ROW = "_sdc_row"
_OF_THE_LOG = ("_sdc_deleted_at", "_sdc_lsn")
# The types that are stored as the text that they have at the source.
_PLAIN_KEYS = ("smallint", "integer", "bigint", "text", "character varying", "uuid")

_COLUMNS = """
SELECT attname, CASE typtype WHEN 'e' THEN 'enum' ELSE format_type(atttypid, NULL) END,
    format_type(atttypid, -1), coalesce(attnum = ANY (conkey), false)
FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type AS t ON t.oid = atttypid
JOIN pg_catalog.pg_class AS c ON c.oid = attrelid
-- The children of a table that is not partitioned may repeat its keys.
LEFT JOIN pg_catalog.pg_constraint
    ON conrelid = attrelid AND contype = 'p' AND (relkind = 'p' OR NOT relhassubclass)
WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped
"""


@contextmanager
def opened(tap: Tap, source: Json) -> Iterator[SourceTable]:
    """A stream, from a catalog that has no other, in a snapshot of its own."""
    [stream] = tap.streams(source["catalog"], source["state"]).values()
    options = {"isolation_level": "REPEATABLE READ", "postgresql_readonly": True}
    with stream.connector._engine.connect().execution_options(**options) as connection:
        connection.connection.set_client_encoding("UTF8")  # That of the files.
        connection.begin()
        yield SourceTable(stream, connection, source["dialect"])


class SourceTable:
    """The rows that the tap would send of a stream. Making one raises unless they can be copied."""

    def __init__(self, stream: Any, connection: Any, dialect: str) -> None:
        self._stream, self._connection, self._dialect = stream, connection, dialect
        self._cursor = connection.connection.cursor()
        is_old = self._cursor.connection.server_version < _OLDEST_SERVER
        if is_old or int(self.value("SHOW extra_float_digits")) < 1:
            raise CannotLookError(
                "the source does not write floats as PostgreSQL 12 does by default"
            )
        self.is_log_based = stream.replication_method == "LOG_BASED"
        self._schemas = {
            name: schema
            for name, schema in stream.get_selected_schema()["properties"].items()
            if not (self.is_log_based and name in _OF_THE_LOG)
        }
        self._query = self._first_copy_query() if self.is_log_based else self._usual_query()
        self.waiting = f"({self._compiled(self._query)}) AS {_ROW}"
        self.key = list(stream.primary_keys)
        self.key_texts = ", ".join(f"{quoted(name)}::text" for name in self.key)
        is_incremental = stream.replication_method == "INCREMENTAL"
        self.replication_key = stream.replication_key if is_incremental else None

        name = stream.fully_qualified_name
        self._cursor.execute(_COLUMNS, [f"{quoted(name.schema)}.{quoted(name.table)}"])
        columns = self._cursor.fetchall()
        self._types = {name: kind for name, kind, _, _ in columns}
        self._key_types = {name: exact for name, _, exact, is_key in columns if is_key}
        if set(self.key) != self._key_types.keys():
            raise CannotLookError("its key is not a primary key at the source")
        self.spellings = {name: self._spelling(name) for name in self._schemas}
        self.unusual = f"coalesce({' OR '.join(self._unusual_values()) or 'false'}, false)"
        self.digest = f"md5({_ROW}::text)"
        self.layout: Json = {
            "columns": {name: each.stored_as for name, each in self.spellings.items()},
            "null_columns": list(_OF_THE_LOG) if self.is_log_based else [],
            "key": self.key,
            "has_plain_key": all(self._types[name] in _PLAIN_KEYS for name in self.key),
        }

    def count_null_keys(self) -> int:
        """How many rows have null for their replication key."""
        name = self.replication_key
        if name is None or "null" not in self._schemas[name]["type"]:
            return 0
        return int(self.value(f"SELECT count(*) FROM {self.waiting} WHERE {quoted(name)} IS NULL"))

    def with_keys(self, keys: str) -> str:
        """The condition for the rows whose keys are in a JSON list of lists."""
        key = ", ".join(map(quoted, self.key))
        casts = (f"(k ->> {n})::{self._key_types[name]}" for n, name in enumerate(self.key))
        given = f"json_array_elements({self.literal(keys)}) AS given (k)"
        return f"(({key}) IN (SELECT {', '.join(casts)} FROM {given}))"

    def require_that_it_narrows(self, clause: str) -> None:
        """The tap joins its clauses with AND, and puts no brackets around one that has an OR."""
        import sqlalchemy

        narrowed = self._compiled(self._query.where(sqlalchemy.text(as_text(clause))))
        if self.rows(f"SELECT FROM ({narrowed}) AS t WHERE NOT {clause} LIMIT 1"):
            raise CannotLookError("one of its `custom_where_clauses` has an OR outside brackets")

    def copy(self, condition: str, style: Json, file: Any) -> int:
        """Write some of the rows as the plugins would store them, and tell how many.

        The writer's `style` has its `zones`, and the `metadata` to end each binary row with.
        """
        zones = {role: self._zone(zone) for role, zone in style["zones"].items()}
        values = [each.sql.format(quoted(name), **zones) for name, each in self.spellings.items()]
        is_csv = self._dialect == "duckdb"
        if not is_csv:
            typed = list(zip(values, self.layout["columns"].values(), strict=True))
            typed += [(self.literal(value), kind) for _, kind, value in style["metadata"]]
            values = [f"({value})::{kind}" for value, kind in typed]
        self._cursor.copy_expert(
            f"COPY (SELECT {', '.join(values)} FROM {self.waiting} WHERE {condition}) "
            f"TO STDOUT (FORMAT {'csv' if is_csv else 'binary'})",
            file,
        )
        return int(self._cursor.rowcount)

    def schema_messages(self) -> Iterator[str]:
        return map(_line, self._stream._generate_schema_messages())

    def record_messages(self, condition: str) -> Iterator[tuple[str, bool]]:
        """Some rows as the tap's own code writes them, and whether each has an unusual value."""
        import sqlalchemy

        sql = f"SELECT *, {self.unusual} FROM {self.waiting} WHERE {condition}"
        typed = [sqlalchemy.column(each.name, each.type) for each in self._query.selected_columns]
        query = sqlalchemy.text(as_text(sql)).columns(*typed, sqlalchemy.column(_ROW))
        for row in self._connection.execute(query.execution_options(stream_results=True)):
            record = {each.name: row[number] for number, each in enumerate(typed)}
            record |= dict.fromkeys(self.layout["null_columns"])
            for message in self._stream._generate_record_messages(record):
                yield _line(message), row[-1]

    def rows(self, sql: str) -> list[Any]:
        self._cursor.execute(sql)
        return list(self._cursor.fetchall())

    def value(self, sql: str) -> Any:
        return self.rows(sql)[0][0]

    def literal(self, value: Any) -> str:
        return self._bound("%s", [value])

    def _usual_query(self) -> Any:
        self._stream._write_starting_replication_value(None)
        return self._stream.build_query().order_by(None)

    def _first_copy_query(self) -> Any:
        """The tap builds this one where it runs it, so it cannot be asked for it."""
        import sqlalchemy

        stream = self._stream
        table = stream.connector.get_table(stream.fully_qualified_name, list(self._schemas))
        options = stream.config.get("stream_options", {}).get(stream.name, {})
        clauses = options.get("custom_where_clauses") or ()
        return table.select().where(*(sqlalchemy.text(clause.strip()) for clause in clauses))

    def _spelling(self, name: str) -> Spelling:
        kind = self._types.get(name)
        if name.startswith("_sdc_"):
            raise CannotLookError(f"its column '{name}' is named like a loader's own")
        if kind and kind not in SPELLINGS:
            raise CannotLookError(f"its column '{name}' is of the type {kind}")
        if kind is None or not self._is_as_discovered(name):
            raise CannotLookError(f"its column '{name}' is not as the catalog describes it")
        return spelling_of(kind, self._dialect)

    def _is_as_discovered(self, name: str) -> bool:
        column = self._query.selected_columns[name]
        discovered = self._stream.connector.to_jsonschema_type(column.type)
        return _essence(discovered) == _essence(self._schemas[name])

    def _unusual_values(self) -> Iterator[str]:
        for name, each in self.spellings.items():
            if each.unusual:
                yield f"({each.unusual.format(quoted(name))})"
            # The loader may refuse the null that the tap makes of NaN.
            is_number = "number" in self._schemas[name]["type"] and "json" not in self._types[name]
            if is_number and "null" not in self._schemas[name]["type"]:
                yield f"({HUGE_OR_NAN.format(quoted(name))})"

    def _zone(self, name: str | None) -> str:
        name = name or self.value("SHOW TimeZone")
        zone = self.literal(name)
        # As a session's zone CET has summer time, but in AT TIME ZONE it is a fixed offset.
        sql = f"SELECT FROM pg_timezone_abbrevs WHERE abbrev = {zone}"
        has_times = any("zone}" in each.sql for each in self.spellings.values())
        if has_times and name not in ("UTC", "GMT") and self.rows(sql):
            raise CannotLookError(f"the time zone '{name}' is also an abbreviation")
        return zone

    def _compiled(self, query: Any) -> str:
        compiled = query.compile(dialect=self._connection.dialect)
        return self._bound(str(compiled), compiled.params)

    def _bound(self, sql: str, values: Any) -> str:
        return str(self._cursor.mogrify(sql, values).decode())


def _line(message: Any) -> str:
    return f"{as_json(message.to_dict())}\n"


def _essence(schema: Json) -> Json:
    """A column's schema, less what has no bearing on how a value is stored."""
    types = schema.get("type", [])
    types = {types} if isinstance(types, str) else set(types)
    rest = {key: value for key, value in schema.items() if key != "description"}
    return {**rest, "type": types - {"null"}}


def as_text(sql: str) -> str:
    """SQL for `sqlalchemy.text`, which takes a word after a colon for a parameter."""
    return sql.replace(":", "\\:")
