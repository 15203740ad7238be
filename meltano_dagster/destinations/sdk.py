"""The SQL loaders that are built on the Singer SDK."""

from __future__ import annotations

import re

from meltano_dagster.destinations.family import Family
from meltano_dagster.destinations.names import conformed, without_leading_digit, without_symbols


class Sdk(Family, frozen=True):
    """A SQL loader on the Singer SDK.

    The last part of a stream is its table, and the one before it the schema if none is set.
    """

    is_known = True

    def spell(self, name: str) -> str:
        return conformed(name)

    def schema(self, stream: str) -> str | None:
        parts = stream.split("-")
        own = self.spell(parts[-2]) if len(parts) in (2, 3) else None
        return self.setting("default_target_schema") or own

    def names(self, stream: str) -> list[str]:
        return [self.spell(stream.rpartition("-")[2])]


class Postgres(Sdk, frozen=True):
    """MeltanoLabs' target-postgres, which keeps a name's case and ignores `load_method`."""

    def spell(self, name: str) -> str:
        return name

    def schema(self, stream: str) -> str:
        return self.setting("default_target_schema") or "melty"

    def overwrites(self, stream: str | None) -> bool:
        return False

    @property
    def could_copy(self) -> bool:
        return not self.config.get("use_copy")


class Snowflake(Sdk, frozen=True):
    """MeltanoLabs' target-snowflake."""

    def schema(self, stream: str) -> str | None:
        return (super().schema(stream) or self.setting("schema") or "").upper() or None

    def names(self, stream: str) -> list[str]:
        table = stream if self.config.get("use_raw_stream_names") else stream.rpartition("-")[2]
        return [self.spell(table).upper()]

    @property
    def appends(self) -> bool:
        return self.setting("load_method") == "append-only"


class SqlServer(Sdk, frozen=True):
    """Storebrand's target-mssql, and MeltanoLabs' fork of it."""

    def spell(self, name: str) -> str:
        return _split_at_capitals(without_symbols(name))

    def schema(self, stream: str) -> str | None:
        schema = super().schema(self._prefixed(stream))
        return "dbo" if schema == "public" and not self.setting("default_target_schema") else schema

    def names(self, stream: str) -> list[str]:
        return super().names(self._prefixed(stream))

    def _prefixed(self, stream: str) -> str:
        return (self.setting("table_prefix") or "") + stream


class MySql(Sdk, frozen=True):
    """thkwag's target-mysql, which moves leading underscores to the end of a name."""

    def spell(self, name: str) -> str:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII)
        rest = name.lstrip("_")
        return _split_at_capitals(rest.ljust(len(name), "_"))

    def schema(self, stream: str) -> str | None:
        return super().schema(stream) or self._named_database


class ClickHouse(Sdk, frozen=True):
    """Shaped's target-clickhouse, which creates each table in the connection's database."""

    def schema(self, stream: str) -> str:
        return self._named_database or "default"

    def names(self, stream: str) -> list[str]:
        return [name] if (name := self.setting("table_name")) else super().names(stream)

    @property
    def appends(self) -> bool:
        return not self.overwrites(None) and "Replacing" not in (self.setting("engine_type") or "")


def _split_at_capitals(name: str) -> str:
    """A name split at its capitals: `Account_History` gives `account__history`."""
    split = re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return without_leading_digit(split.lower())
