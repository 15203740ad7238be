"""Preparing a dbt plugin for Dagster: its manifest, and the streams that load its sources."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.dbt.invocation import Dbt
from meltano_dagster.dbt.manifest import is_built, without_secrets
from meltano_dagster.dbt.results import MANIFEST
from meltano_dagster.dbt.secrets import PARSE_CACHE, GivenSecrets
from meltano_dagster.dbt.sources import link_sources, sources_of
from meltano_dagster.destinations.destination import Table
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.files import read_json, write_atomically

# The loader, the extractor, the stream, and its name after the mappings, which may copy it.
StreamKey = tuple[str, str, str, str]
_LISTED = re.compile(r'\{"unique_id": (".*")\}')


class PreparedDbt(Struct, frozen=True):
    """What `prepare` keeps of a dbt project, beside its manifest."""

    fingerprint: str
    project_directory: str
    """Relative to the Meltano project, so that a copy of that elsewhere is prepared too."""
    links: Mapping[str, list[str]] = field(default_factory=dict)
    """By a source's unique ID: the loader, extractor and stream of each that fills it, in turn."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """By a source's unique ID: why it is linked to no stream."""
    selected: Sequence[str] | None = None
    """The unique IDs that the plugin's annotations or default selector choose. None is all."""
    plans: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By command: the unique IDs that it runs, where that is known beforehand."""

    def streams_of(self, source: str) -> list[tuple[str, ...]]:
        names = self.links.get(source, [])
        return [tuple(names[start : start + 3]) for start in range(0, len(names), 3)]


def prepare_dbt(
    dbt: Dbt, before: PreparedDbt | None, loaded: Mapping[StreamKey, Sequence[Table]]
) -> PreparedDbt:
    """Parse the project if it has changed, and link its sources. A failure spares `before`."""
    workspace = dbt.context.workspace
    path = workspace.dbt_directory(dbt.resolved.plugin.name) / MANIFEST
    dbt.install_packages()
    fingerprint = dbt.fingerprint()
    if before and before.fingerprint == fingerprint and path.exists():
        prepared, manifest = before, read_json(path)
    else:
        prepared, manifest = _parsed(dbt, fingerprint)

    sources = sources_of(manifest)
    links = link_sources(sources, loaded)
    namesakes = {
        table.name.casefold(): f" '{key[1]}' loads one of its name as {table.schema}.{table.name}."
        for key, tables in loaded.items()
        for table in tables[:1]
        if table.schema
    }
    return replace(
        prepared,
        project_directory=os.path.relpath(dbt.project_directory, workspace.project.root),
        links={
            source: [name for stream in sorted({key[:3] for key in keys}) for name in stream]
            for source, keys in links.items()
            if keys
        },
        notes={
            source.unique_id: "No pair of the Meltano project loads this table."
            + namesakes.get(source.identifier.casefold(), "")
            for source in sources
            if links.get(source.unique_id) == []
        },
    )


def _parsed(dbt: Dbt, fingerprint: str) -> tuple[PreparedDbt, dict[str, Any]]:
    context, plugin = dbt.context, dbt.resolved.plugin
    context.inform(f"Parsing the dbt project of '{plugin.name}'.")
    target = dbt.private_target()  # One for all calls, so that the project is parsed only once.
    manifest, cache = _parse(dbt, target)
    selected, plans = dbt.selections.resolve(manifest, partial(_list_nodes, dbt, target))
    built = {unique_id for unique_id, node in manifest["nodes"].items() if is_built(node)}
    if built and selected is not None and built.isdisjoint(selected):
        message = f"The {plugin} selects no model, seed or snapshot, so it has no assets."
        hint = "Check its `select` and `exclude` annotations, and dbt's default selector."
        context.warn(Problem(message, hint, plugin.location, code="dbt-selects-nothing"))

    directory = context.workspace.dbt_directory(plugin.name)
    if cache:  # It holds the values of variables.
        write_atomically(directory / PARSE_CACHE, cache, mode=0o600)
    else:
        (directory / PARSE_CACHE).unlink(missing_ok=True)
    write_atomically(directory / MANIFEST, json.dumps(manifest))
    return PreparedDbt(fingerprint, "", selected=selected, plans=plans), manifest


def _parse(dbt: Dbt, target: Path) -> tuple[dict[str, Any], bytes | None]:
    """Return the manifest, masked, and the next parse cache unless it holds a secret."""
    options = {"target_path": target, "write_json": "true", "use_colors": "false"}
    # Before 1.5, `dbt parse` writes no manifest, and `dbt ls` does.
    for arguments in (["parse"], ["--quiet", "ls"]):
        command = dbt.direct([*arguments, *dbt.project_arguments], None, **options)
        dbt.execute(command)
        if (target / MANIFEST).exists():
            break
    else:
        raise ConfigurationError(
            f"The {dbt.resolved.plugin} wrote no manifest.",
            "Use dbt 1.2 or later, and no `target-path` that overrides DBT_TARGET_PATH.",
        )
    masker = dbt.context.masker
    manifest = without_secrets(read_json(target / MANIFEST), masker.mask)
    with suppress(FileNotFoundError):
        cache = (target / PARSE_CACHE).read_bytes()
        if not GivenSecrets.of(masker, command).are_in_cache(cache):
            return manifest, dbt.cache_header + cache
    return manifest, None


def _list_nodes(dbt: Dbt, target: Path, selection: Sequence[str]) -> set[str]:
    """The unique IDs that `dbt ls` gives for these arguments."""
    found: set[str] = set()

    def read(block: bytes) -> str:
        text = block.decode(errors="replace")
        found.update(map(json.loads, _LISTED.findall(text)))
        return _LISTED.sub("", text)

    arguments = ["ls", *dbt.project_arguments, "--output", "json", "--output-keys", "unique_id"]
    options = {"log_format": "text", "use_colors": "false", "write_json": "false"}
    command = dbt.direct([*arguments, *selection], None, target_path=target, **options)
    dbt.execute(command, None, read)
    return found
