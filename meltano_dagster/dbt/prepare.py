"""Preparing a dbt plugin for Dagster: its manifest, and the streams that load its sources."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from meltano_dagster.dbt.invocation import PARSE_CACHE, Dbt
from meltano_dagster.dbt.sources import Source, link_sources, sources_of
from meltano_dagster.destinations.destination import Table
from meltano_dagster.errors import (
    Problem,
)
from meltano_dagster.files import read_json, write_atomically

# The loader, the extractor, the stream, and its name after the mappings, which may copy it.
StreamKey = tuple[str, str, str, str]


@dataclass(frozen=True)
class PreparedDbt:
    """What `prepare` keeps of a dbt project, beside its manifest."""

    fingerprint: str
    project_directory: str
    """Relative to the Meltano project, so that a copy of that elsewhere is prepared too."""
    links: Mapping[str, list[str]] = field(default_factory=dict)
    """By a source's unique ID: the loader, extractor and stream that load it."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """By a source's unique ID: why it is linked to no stream."""


def prepare_dbt(
    dbt: Dbt, before: PreparedDbt | None, loaded: Mapping[StreamKey, Sequence[Table]]
) -> PreparedDbt:
    context, plugin = dbt.context, dbt.resolved.plugin
    directory = context.workspace.dbt_directory(plugin.name)
    dbt.install_packages()
    fingerprint = dbt.fingerprint()
    if not (
        before and before.fingerprint == fingerprint and (directory / "manifest.json").exists()
    ):
        context.inform(f"Parsing the dbt project of '{plugin.name}'.")
        parsed = dbt.parse()
        if (parsed / PARSE_CACHE).exists():  # It holds the values of variables.
            write_atomically(
                directory / PARSE_CACHE, (parsed / PARSE_CACHE).read_bytes(), mode=0o600
            )
        write_atomically(directory / "manifest.json", (parsed / "manifest.json").read_bytes())

    sources = sources_of(read_json(directory / "manifest.json"))
    links = link_sources(sources, loaded)
    notes = dict(_why_unlinked(sources, set(links.unlinked), loaded))
    for source, keys in links.ambiguous.items():
        streams = " and ".join("/".join(key[:3]) for key in keys)
        notes[source] = f"It could be loaded by {streams}, so it is linked to neither."
        hint = "Choose one with `meta: {dagster: {asset_key: [...]}}` on the source's table."
        context.warn(Problem(f"{source}: {notes[source]}", hint))
    return PreparedDbt(
        fingerprint,
        os.path.relpath(dbt.project_directory, context.workspace.project.root),
        {source: list(key[:3]) for source, key in links.linked.items()},
        notes,
    )


def _why_unlinked(
    sources: Sequence[Source], unlinked: set[str], loaded: Mapping[StreamKey, Sequence[Table]]
) -> Iterator[tuple[str, str]]:
    namesakes = {
        table.name.casefold(): f" '{key[1]}' loads one of its name as {table.schema}.{table.name}."
        for key, tables in loaded.items()
        for table in tables[:1]
        if table.schema
    }
    for source in sources:
        if source.unique_id in unlinked:
            elsewhere = namesakes.get(source.identifier.casefold(), "")
            yield source.unique_id, f"No pair of the Meltano project loads this table.{elsewhere}"
