"""The loaders that name a table after the whole of a stream's name."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from meltano_dagster.destinations.family import Family
from meltano_dagster.destinations.names import snake_case, underscored


class BigQuery(Family):
    """z3z1ma's target-bigquery, and adswerve's and YouCruit's, which differ in their settings."""

    is_known = True

    def schema(self, stream: str) -> str | None:
        return self.setting("dataset", "dataset_id")

    def names(self, stream: str) -> list[str]:
        prefix, suffix = (self.setting(key) or "" for key in ("table_prefix", "table_suffix"))
        name = underscored(f"{prefix}{stream}{suffix}")
        return [name, f"{name}_view"] if self.config.get("generate_view") else [name]

    def overwrites(self, stream: str | None) -> bool:
        patterns = self.config.get("overwrite")
        if not isinstance(patterns, list):
            return super().overwrites(stream)
        if stream is None:
            return any(not str(pattern).startswith("!") for pattern in patterns)
        matching = [p for p in map(str, patterns) if fnmatchcase(stream, p.removeprefix("!"))]
        return bool(matching) and not matching[-1].startswith("!")

    @property
    def appends(self) -> bool:
        if "project" not in self.config:
            method = (self.setting("replication_method") or "").lower()
            return method == "append" or bool(self.config.get("append_only"))
        return not (self.config.get("upsert") or self.overwrites(None))


class Datamill(Family):
    """Datamill's target-postgres and target-snowflake."""

    is_known = True

    def schema(self, stream: str) -> str:
        return self.setting("postgres_schema", "snowflake_schema") or "public"

    def names(self, stream: str) -> list[str]:
        name = re.sub("^(?![a-z_])", "_", re.sub(r"[^\w$]", "_", stream.lower()))
        return [name.upper() if self.engine == "snowflake" else name]


class Sqlite(Family):
    """MeltanoLabs' target-sqlite."""

    is_known = True

    @property
    def file(self) -> str | None:
        path = PurePosixPath(self.setting("database") or "")
        return str(path.with_suffix(".db")) if path.name else None

    def names(self, stream: str) -> list[str]:
        return [snake_case(stream)]
