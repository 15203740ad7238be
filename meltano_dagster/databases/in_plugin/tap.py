"""MeltanoLabs' tap-postgres, whose own class gives the connection, with its tunnel and SSL."""

from __future__ import annotations

import importlib
import json
import re
from contextlib import redirect_stdout
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .keys import CannotLookError
from .requests import UnreachableError, reason_of

_OLDEST_RELEASE = (0, 10)


class Tap:
    """The tap with its config. It connects when it is first asked to."""

    def __init__(self, config: dict[str, Any]) -> None:
        release = version("meltanolabs-tap-postgres")
        if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_RELEASE:
            raise CannotLookError(f"the extractor's release {release} is older than 0.10")
        self._class = importlib.import_module("tap_postgres.tap").TapPostgres
        self._given = config
        # With no catalog, it would discover one.
        self._bare = self._class(config=self._given, catalog={"streams": []}, setup_mapper=False)
        self._connection: Any = None

    @property
    def connection(self) -> Any:
        """A psycopg2 connection in autocommit, which is kept until a request fails."""
        if self._connection is None:
            try:
                pooled = self._bare.connector._engine.raw_connection()
            except Exception as error:
                raise UnreachableError(reason_of(error)) from error
            pooled.detach()
            self._connection = pooled.dbapi_connection
            self._connection.autocommit = True
        return self._connection

    def query(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, values)
            return list(cursor.fetchall()) if cursor.description else []

    def server_version(self) -> int:
        """PostgreSQL's version, as in 150004."""
        return int(self.connection.server_version)

    def streams(self, catalog_file: str, state: str = "{}") -> dict[str, Any]:
        """The tap's own streams by ID, as it would make them of this catalog and state."""
        tap = self._set_up(catalog_file, state, {})
        return {stream.tap_stream_id: stream for stream in tap.streams.values()}

    def discover(self) -> str:
        """The catalog, as `--discover` prints it."""
        return str(self._another({}).catalog_json_text)

    def sync(self, catalog_file: str, state: str, settings: dict[str, Any], path: str) -> None:
        """Do what the tap's command does with some other settings, into a file."""
        with Path(path).open("w", encoding="utf-8") as file, redirect_stdout(file):
            self._set_up(catalog_file, state, settings).sync_all()

    def _set_up(self, catalog_file: str, state: str, settings: dict[str, Any]) -> Any:
        catalog = json.loads(Path(catalog_file).read_bytes())
        tap = self._another(settings, catalog=catalog, state=json.loads(state, parse_float=Decimal))
        tap.setup_mapper()
        return tap

    def _another(self, settings: dict[str, Any], **inputs: Any) -> Any:
        tap = self._class(config={**self._given, **settings}, setup_mapper=False, **inputs)
        # One connector, and so one tunnel, serves them all.
        tap.connector = self._bare.connector
        tap.connection_parameters = self._bare.connection_parameters
        return tap

    def release(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def as_json(value: Any) -> str:
    """A value as the tap writes it."""
    return str(importlib.import_module("singer_sdk.singerlib.json").serialize_json(value))
