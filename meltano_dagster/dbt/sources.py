"""The table or the files that each of a manifest's sources reads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from meltano_dagster.dbt.manifest import has_asset_key
from meltano_dagster.dbt.tables import NAMES_A_FORMAT, engine_in


@dataclass(frozen=True)
class Source:
    """A dbt source, with the fields of the `Table` that it reads."""

    unique_id: str
    schema: str | None  # None if it reads nothing that a loader writes.
    identifier: str
    database: str | None = None
    engine: str | None = None
    has_asset_key: bool = False


def sources_of(manifest: Mapping[str, Any]) -> list[Source]:
    adapter = manifest.get("metadata", {}).get("adapter_type") or ""
    return [_source(key, node, adapter) for key, node in manifest.get("sources", {}).items()]


def _source(unique_id: str, node: Mapping[str, Any], adapter: str) -> Source:
    config = node.get("config") or {}
    source = Source(
        unique_id,
        schema=node["schema"],
        identifier=(node.get("identifier") or node["name"]).strip('"`'),
        database=node.get("database"),
        # DuckDB attaches the databases of other engines.
        engine=None if adapter == "duckdb" else engine_in(adapter),
        has_asset_key=has_asset_key(node),
    )
    options = {*config, *(node.get("meta") or ())} if adapter == "duckdb" else set()
    if "plugin" in options:
        return replace(source, schema=None)
    if "external_location" in options:
        return _reading_files(source, node.get("relation_name") or "")
    return source


def _reading_files(source: Source, relation: str) -> Source:
    """Read `'out/users.csv'`, `'out/users-*.csv'` and `read_csv('out/users/*')` alike."""
    quoted = re.search("""['"]([^'"]+)['"]""", relation)
    path = PurePosixPath(quoted[1] if quoted else "")
    file_format = NAMES_A_FORMAT.search(f"{''.join(path.suffixes)} {relation.partition('(')[0]}")
    file = re.sub(r"(\.(parquet|csv|jsonl?|gz))+$", "", path.name)
    parts = (part.partition("*")[0].rstrip("-_.") for part in (*path.parent.parts, file))
    names = [name for name in parts if name]
    if file_format is None or len(names) < 2:
        return replace(source, schema=None)
    folder, name = names[-2:]
    return replace(source, schema=folder, identifier=name, database=None, engine=file_format[0])
