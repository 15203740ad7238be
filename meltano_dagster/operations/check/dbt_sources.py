"""The check for dbt sources that nothing fills, as `prepare` last found them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from meltano_dagster.dbt.commands import is_dbt
from meltano_dagster.dbt.invocation import Dbt
from meltano_dagster.dbt.prepare import PreparedDbt
from meltano_dagster.dbt.results import MANIFEST, read_artifact
from meltano_dagster.dbt.sources import built_sources
from meltano_dagster.dbt.transforms import pipeline_for_assets
from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.files import read_text
from meltano_dagster.operations.check.findings import Finding
from meltano_dagster.operations.prepared import read_prepared
from meltano_dagster.runtime.context import RunContext

_HINT = (
    "Check its schema and name against the loader's, or name its asset with "
    "`meta: {dagster: {asset_key: [...]}}`."
)


def check_dbt_sources(context: RunContext) -> Iterator[Finding]:
    workspace = context.workspace
    prepared = read_prepared(workspace)
    paths = {name: workspace.dbt_directory(name) / MANIFEST for name in prepared.dbt}
    manifests = {name: each for name, path in paths.items() if (each := read_artifact(path))}
    built = built_sources(manifests)
    for plugin in filter(is_dbt, workspace.project.plugins):
        if plugin.problem:
            continue
        try:
            pipeline = pipeline_for_assets(context, plugin)
            dbt = Dbt(context, workspace.resolver.plugin(plugin, pipeline))
            has_project = (dbt.project_directory / "dbt_project.yml").exists()
            known = prepared.dbt.get(plugin.name)
            is_current = has_project and known and known.fingerprint == dbt.fingerprint()
            sources = manifests.get(plugin.name, {}).get("sources") if is_current else None
        except ConfigurationError:  # That is a finding about the plugin.
            has_project, known, sources = True, None, None
        if not has_project:
            folder = os.path.relpath(dbt.project_directory, workspace.project.root)
            message = f"The {plugin} has no dbt project: {folder}/dbt_project.yml is missing."
            hint = (
                f"Check its `project_dir`, or start one with `meltano-dagster add {plugin.name}`."
            )
            yield Finding("warning", "dbt-project", Problem(message, hint, plugin.location))
        elif known and sources is not None:
            others = {key: each for key, each in sources.items() if (plugin.name, key) not in built}
            yield from _unlinked(known, others, dbt.project_directory)
        else:
            cause = "has changed since it was prepared" if known else "has not been prepared"
            message = f"The sources of the {plugin} were not checked: it {cause}."
            problem = Problem(message, "Run `meltano-dagster prepare` first.", plugin.location)
            yield Finding("note", "not-checked", problem)


def _unlinked(known: PreparedDbt, sources: Mapping[str, Any], folder: Path) -> Iterator[Finding]:
    lines_of = cache(lambda path: read_text(path).splitlines())
    for unique_id, note in known.notes.items():
        if source := sources.get(unique_id):
            path = folder / source["original_file_path"]
            location = Location(path, _line(lines_of(path), source)) if path.is_file() else None
            message = f"The dbt source {source['source_name']}.{source['name']} is unlinked. {note}"
            yield Finding("warning", "unlinked-source", Problem(message, _HINT, location))


def _line(lines: list[str], source: Mapping[str, Any]) -> int | None:
    """The line on which a table is first named after its source. The manifest has none."""
    names = [source["source_name"], source["name"]]
    for number, line in enumerate(lines, 1):
        while match := re.search(rf"""\bname:\s*["']?{re.escape(names[0])}(?![\w-])""", line):
            if not (names := names[1:]):
                return number
            line = line[match.end() :]
    return None
