"""The dbt step of `elt`, and the `transform` plugins that are dbt packages."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from meltano_dagster.dbt.commands import is_dbt
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.keys import nest
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.project.yaml_edit import edit_yaml
from meltano_dagster.runtime.blocks import Pair
from meltano_dagster.runtime.dbt import Dbt
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.load import resolve_pipeline
from meltano_dagster.runtime.pairs import plan_pairs
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.settings.resolver import ResolvedPlugin

# The `@` of a user name, as in git@host:path, comes before the first slash.
_REVISION = re.compile(r"(?P<git>.*?[^/]/[^/@][^@]*)@(?P<revision>[^@]+)")


def transformer_of(project: MeltanoProject) -> Plugin:
    """The dbt that `--transform` runs: the first transformer, or else the first dbt utility."""
    if plugin := next(filter(is_dbt, project.plugins), None):
        return plugin
    raise ConfigurationError(
        "The project has no dbt to transform with.",
        "Add one with `meltano-dagster add transformer dbt`.",
    )


def dbt_after(runner: Runner, pair: Pair) -> Dbt:
    """dbt, told of the pair before it and of the transform in its extractor's namespace."""
    resolver, project = runner.workspace.resolver, runner.workspace.project
    pipeline = resolve_pipeline(runner, pair)
    variables = pipeline.variables()
    loader = pipeline.loader.settings
    if schema := loader.get("schema") or loader.get("default_target_schema"):
        variables.setdefault("MELTANO_LOAD__TARGET_SCHEMA", str(schema))
    for plugin in project.plugins_of(PluginType.TRANSFORMS):
        if plugin.namespace == pair.extractor.namespace:
            variables |= runner.admit(resolver.plugin(plugin, variables)).pipeline_variables()
            break
    return ready_dbt(runner, transformer_of(project), variables)


def dbt_for_assets(runner: Runner, plugin: Plugin) -> Dbt:
    """The classic `dbt` takes its target from a loader, so it is told of the pair it follows."""
    project = runner.workspace.project
    values = [s.default for s in plugin.settings] + [
        w.value for w in plugin.configuration.values.values()
    ]
    if "MELTANO_LOAD" in str(values) and plugin is transformer_of(project):
        pairs = plan_pairs(project)
        followed = {
            (s.extractor, s.loader) for s in project.schedules.values() if s.transform != "skip"
        }
        candidates = [p for p in pairs if (p.extractor.name, p.loader.name) in followed] or pairs
        if len(candidates) == 1:
            return dbt_after(runner, Pair(candidates[0].extractor, candidates[0].loader))
    return ready_dbt(runner, plugin)


def ready_dbt(runner: Runner, plugin: Plugin, pipeline: Mapping[str, str] | None = None) -> Dbt:
    """Resolve dbt, install it if need be, and bring its project up to date with the transforms."""
    dbt = Dbt(runner, runner.admit(runner.workspace.resolver.plugin(plugin, pipeline)))
    install_missing(runner, [plugin])
    write_transforms(dbt, pipeline)
    return dbt


def write_transforms(dbt: Dbt, pipeline: Mapping[str, str] | None = None) -> None:
    """Put each transform into packages.yml, and its `vars` into dbt_project.yml."""
    workspace = dbt.runner.workspace
    transforms = [p for p in workspace.project.plugins_of(PluginType.TRANSFORMS) if not p.problem]
    if not transforms or dbt.resolved.plugin is not transformer_of(workspace.project):
        return
    if not (project_file := dbt.project_directory / "dbt_project.yml").exists():
        raise ConfigurationError(
            f"There is no {project_file} to add the transforms to.",
            f"Check the `project_dir` of the {dbt.resolved.plugin}.",
        )
    for plugin in transforms:
        transform = dbt.runner.admit(workspace.resolver.plugin(plugin, pipeline))
        if package := _package(dbt, plugin):
            with edit_yaml(dbt.project_directory / "packages.yml") as document:
                listed = (document.data or {}).get("packages") or []
                source = next(iter(package))
                same = [i for i, p in enumerate(listed) if p.get(source) == package[source]]
                if not same:
                    document.append(["packages"], package)
                elif "revision" in package:
                    document.set(["packages", same[0], "revision"], package["revision"])
        with edit_yaml(project_file) as document:
            name = transform.settings["_package_name"]
            is_old = (document.data or {}).get("config-version") == 1
            for key, value in _vars(dbt, transform).items():
                document.set(
                    ["models", name, "vars", key] if is_old else ["vars", name, key], value
                )


def _package(dbt: Dbt, plugin: Plugin) -> dict[str, str] | None:
    if not plugin.pip_url:
        return None
    folder = dbt.runner.workspace.project.root / plugin.pip_url
    if (folder / "dbt_project.yml").exists():
        return {"local": os.path.relpath(folder, dbt.project_directory)}
    # A variable stays one, so that no credential is written to the file.
    url = re.sub(r"\$\{(\w+)\}|\$([A-Z][A-Z0-9_]*)", r"{{ env_var('\1\2') }}", plugin.pip_url)
    url = url.removeprefix("git+")
    return match.groupdict() if (match := _REVISION.fullmatch(url)) else {"git": url}


def _vars(dbt: Dbt, transform: ResolvedPlugin) -> dict[str, Any]:
    resolved = transform.settings.resolve(transform.settings.definitions["_vars"])
    for key, part in resolved.parts.items():
        was_expanded = part.source is not None and part.source.value != part.value
        if was_expanded and dbt.runner.masker.mask_values(part.value) != part.value:
            raise ConfigurationError(
                f"The var '{key}' of the {transform.plugin} would put a secret in a dbt file.",
                "Have dbt read it instead, with {{ env_var('NAME') }}.",
                part.source.location if part.source else None,
            )
    return nest(resolved.value) if resolved.parts else dict(resolved.value or {})
