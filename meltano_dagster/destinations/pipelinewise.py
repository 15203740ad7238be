"""PipelineWise's loaders, and those that began as copies of them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from meltano_dagster.destinations.family import Family
from meltano_dagster.destinations.names import Url, plain, underscored


class Pipelinewise(Family, frozen=True):
    """PipelineWise's loaders.

    A stream is `[[database-]schema-]table`, and its schema only picks a `schema_mapping`.
    """

    is_known = True

    @property
    def url(self) -> Url | None:
        return None

    def schema(self, stream: str) -> str | None:
        *qualifiers, _ = stream.split("-", 2)
        mapping = self.config.get("schema_mapping")
        mapped = (
            mapping.get(qualifiers[-1]) if qualifiers and isinstance(mapping, Mapping) else None
        )
        if isinstance(mapped, Mapping):
            return str(mapped.get("target_schema") or "") or None
        return self.setting("default_target_schema") or self.setting("dataset_id")

    def names(self, stream: str) -> list[str]:
        table = stream.split("-", 2)[-1]
        if self.engine == "bigquery":
            return [underscored(table)]
        return [plain(table).upper() if self.engine == "snowflake" else plain(table)]

    def overwrites(self, stream: str | None) -> bool:
        return False


class DuckDb(Pipelinewise, frozen=True):
    """target-duckdb, for a file or for MotherDuck."""

    @property
    def file(self) -> str | None:
        """The database's file.

        `path` wins over `filepath`, to which the Hub gives a default. A token may follow it.
        """
        return (self.setting("path", "filepath") or "").partition("?")[0] or None

    @property
    def database(self) -> str | None:
        file = re.sub("^(md|motherduck):", "", self.file or "")
        return self.setting("database", "dbname") or PurePosixPath(file).stem or None
