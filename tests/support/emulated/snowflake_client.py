"""Points Snowflake's connector at fakesnow, and stands in for the stages that fakesnow lacks.

A file that is `PUT` becomes a table, with a column for each of `$1`, `$2` and so on. The loader's
own `MERGE` or `COPY` then reads that table. A few other statements that fakesnow lacks are answered
here. Rows with the text in `EMULATOR_LOSES` are passed over without an error.
"""

import csv
import gzip
import os
import re
import uuid
from pathlib import Path
from urllib.parse import urlparse

from snowflake.connector import SnowflakeConnection
from snowflake.connector.cursor import SnowflakeCursor
from snowflake.connector.telemetry_oob import TelemetryService

from .loopback import HOST, PORTS, note

_STAGED_FILE = r"'@([^']*)'(?:\s*\(file_format\s*=>.*?['\"]\))?"
_NEEDLESS = r"(?i)put |remove |start transaction|.* file format |alter table .* drop not null"
_COPY = r"(?is)copy into (\S+) (\(.*?\)) from (.*?)\s*file_format = .*"
_MERGE = r"(?is)(merge into .*? using) \((.*)\) (s on .*)"
# Later releases of the connector have a base for both kinds of cursor.
_CURSOR = next(each for each in SnowflakeCursor.__mro__ if "execute" in vars(each))

_connect, _execute = SnowflakeConnection.connect, _CURSOR.execute
_tables = {}


def connect(self, **options):
    note("login", "")
    parameters = {"CLIENT_OUT_OF_BAND_TELEMETRY_ENABLED": False, "CLIENT_TELEMETRY_ENABLED": False}
    parameters |= options.get("session_parameters") or {}
    local = {"host": HOST, "port": PORTS[0], "protocol": "http", "network_timeout": 10}
    local["schema"] = "PUBLIC"  # fakesnow's MERGE needs the session to have one.
    return _connect(self, **{**options, **local, "session_parameters": parameters})


def execute(self, command, params=None, *arguments, **options):
    note("statement", command)
    verb = command.split()[0].lower()
    if verb == "put":
        _put(self, command, params)
    if re.match(_NEEDLESS, command):
        return _execute(self, "SELECT 1")
    if "RESULT_SCAN" in command:  # fakesnow would not give the columns that are asked of it.
        columns = "table_schema AS schema_name, table_name, column_name, data_type"
        return _execute(self, f"SELECT {columns} FROM information_schema.columns")
    if verb == "show" and "FILE FORMATS" in command:
        return _execute(self, """SELECT 'CSV' AS "type" """)
    if copy := re.fullmatch(_COPY, command):
        table, columns, rows = copy.groups()
        select = rows[1:-1] if rows.startswith("(") else f"SELECT * EXCLUDE n FROM {rows}"
        _execute(self, f"INSERT INTO {table} {columns} {_reading_tables(select)}")
        return _execute(self, f"""SELECT '', '', 0, {self.rowcount} AS "rows_loaded" """)
    if merge := re.fullmatch(_MERGE, command):
        start, select, end = merge.groups()
        source = f"STAGES.SOURCE_{uuid.uuid4().hex}"
        _execute(self, f"CREATE TABLE {source} AS {_reading_tables(select)}")
        command = f"{start} {source} {end}"
    if verb == "create":  # The loaders always give a key, and fakesnow loses its sequences.
        command = command.replace(" AUTOINCREMENT", "")
    return _execute(self, command, params, *arguments, **options)


def _put(cursor, command, params):
    *file, stage = re.findall("'([^']*)'", command)
    path = Path(urlparse(file[0] if file else params["file_uri"]).path)
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    lines = [line for line in lines if os.environ.get("EMULATOR_LOSES", "\0") not in line]
    if ".csv" in path.suffixes:
        kind, stage = "VARCHAR", f"{stage}/{path.name}"
        rows = [[cell or None for cell in row] for row in csv.reader(lines, escapechar="\\")]
    else:
        kind, rows = "VARIANT", [[line] for line in lines]
    table = _tables[stage[1:]] = f"STAGES.FILE_{uuid.uuid4().hex}"
    columns = ", ".join(f"c{number} {kind}" for number, _ in enumerate(rows[0], 1))
    row = f"({', '.join(['%s'] * (len(rows[0]) + 1))})"
    values = [value for number, each in enumerate(rows) for value in (number, *each)]
    _execute(cursor, "CREATE SCHEMA IF NOT EXISTS STAGES")
    _execute(cursor, f"CREATE TABLE {table} (n INT, {columns})")
    _execute(cursor, f"INSERT INTO {table} VALUES {', '.join([row] * len(rows))}", values)


def _reading_tables(sql):
    sql = re.sub(_STAGED_FILE, lambda file: _tables[file[1]], sql, flags=re.IGNORECASE)
    return re.sub(r"\$(\d+)", r"c\1", sql).replace("SEQ8()", "n")


TelemetryService.get_instance().disable()
SnowflakeConnection.connect, _CURSOR.execute = connect, execute
