"""Running dbt as a block: told of the pairs before it, and with the project's transforms."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from meltano_dagster.dbt.commands import DbtBuild, TransformBlock, refreshes_fully, transformer_of
from meltano_dagster.dbt.invocation import Dbt
from meltano_dagster.dbt.project import packages_file
from meltano_dagster.dbt.reporting import run_reporting
from meltano_dagster.dbt.secrets import remove_unmasked_files
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.plan.pipeline import resolve_pipeline
from meltano_dagster.project.blocks import CommandBlock, Pair
from meltano_dagster.project.keys import nest
from meltano_dagster.project.pairs import plan_pairs
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.yaml.edit import edit_yaml
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.settings.expansion import expand
from meltano_dagster.settings.resolver import ResolvedPlugin

# The `@` of a user name, as in git@host:path or https://user@host/path, comes before the path.
_REVISION = re.compile(r"(?P<git>(?:\w+://[^/]*/|[^/:]+:(?!//)|\.{0,2}/)[^@]+)@(?P<revision>[^@]+)")


def run_dbt(context: RunContext, block: CommandBlock | TransformBlock | DbtBuild) -> None:
    """Run one of dbt's commands, the transform after a pair, or the build of some assets."""
    run = run_reporting if context.reports_assets else Dbt.run
    if isinstance(block, DbtBuild):
        dbt = dbt_for_assets(context, block.plugin)
        if block.partly_built and refreshes_fully(dbt.variables):
            raise ConfigurationError(
                f"A full refresh would leave only this run's windows in "
                f"{', '.join(block.partly_built)}.",
                "Choose the whole range of partitions, or run without DBT_FULL_REFRESH.",
                code="partial-full-refresh",
            )
        run(dbt, [*block.subcommand, *dbt.arguments_with(block.variables), *block.selection], None)
        return
    if isinstance(block, TransformBlock):
        dbt = dbt_after(context, block)
        blocks = [CommandBlock(block.transformer, c) for c in (*dbt.preamble(), block.command)]
    else:
        dbt, blocks = ready_dbt(context, block.plugin), [block]
    for each in blocks:
        context.inform(f"Running {each}.")
        run(dbt, [], each.command)


def dbt_after(context: RunContext, block: TransformBlock) -> Dbt:
    """dbt, told of the pair before it and of the transform in its extractor's namespace."""
    namespace = block.pair.extractor.namespace
    own = next((each for each in block.transforms if each.namespace == namespace), None)
    return ready_dbt(context, block.transformer, _variables_after(context, block.pair), own)


def dbt_for_assets(context: RunContext, plugin: Plugin) -> Dbt:
    return ready_dbt(context, plugin, pipeline_for_assets(context, plugin))


def pipeline_for_assets(context: RunContext, plugin: Plugin) -> dict[str, str] | None:
    """The variables that all its pairs agree on, for a dbt that takes its target from them."""
    project = context.workspace.project
    values = [setting.default for setting in plugin.settings]
    values += [written.value for written in plugin.configuration.values.values()]
    if "MELTANO_LOAD" not in str(values):
        return None
    pairs = plan_pairs(project)
    followed = {
        (s.extractor, s.loader) for s in project.schedules.values() if s.transform != "skip"
    }
    candidates = [p for p in pairs if (p.extractor.name, p.loader.name) in followed] or pairs
    variables = [
        _variables_after(context, Pair(planned.extractor, planned.loader)) for planned in candidates
    ]
    return dict(set.intersection(*(set(each.items()) for each in variables))) if variables else None


def _variables_after(context: RunContext, pair: Pair) -> dict[str, str]:
    pipeline = resolve_pipeline(context, pair)
    variables = pipeline.variables()
    if schema := pipeline.destination.configured_schema:
        variables.setdefault("MELTANO_LOAD__TARGET_SCHEMA", schema)
    return variables


def ready_dbt(
    context: RunContext,
    plugin: Plugin,
    pipeline: Mapping[str, str] | None = None,
    transform: Plugin | None = None,
) -> Dbt:
    """Resolve dbt, install it if need be, and bring its project up to date with the transforms."""
    variables = pipeline
    if transform:
        resolved = _resolve_transform(context, transform, pipeline)
        variables = {**(pipeline or {}), **resolved.pipeline_variables()}
    dbt = Dbt(context, context.resolve(plugin, variables))
    remove_unmasked_files(context)
    install_missing(context, [plugin])
    write_transforms(dbt, pipeline)
    return dbt


def write_transforms(dbt: Dbt, pipeline: Mapping[str, str] | None = None) -> None:
    """Put each transform into packages.yml, and its `vars` into dbt_project.yml."""
    workspace = dbt.context.workspace
    transforms = [p for p in workspace.project.plugins_of(PluginType.TRANSFORMS) if not p.problem]
    if not transforms or dbt.resolved.plugin is not transformer_of(workspace.project):
        return
    project_file = dbt.project_directory / "dbt_project.yml"
    if not project_file.exists():
        raise ConfigurationError(
            f"There is no {project_file} to add the transforms to.",
            f"Check the `project_dir` of the {dbt.resolved.plugin}.",
        )
    for plugin in transforms:
        transform = _resolve_transform(dbt.context, plugin, pipeline)
        if package := _package(dbt, plugin):
            _list_package(dbt, package)
        with edit_yaml(project_file) as document:
            name = transform.settings["_package_name"]
            is_old = document.data.get("config-version") == 1
            place = ["models", name, "vars"] if is_old else ["vars", name]
            for key, value in _vars(transform).items():
                document.set([*place, key], value)


def _list_package(dbt: Dbt, package: Mapping[str, str]) -> None:
    def place(entry: object) -> object:
        if isinstance(entry, Mapping) and "local" in entry:
            return (dbt.project_directory / str(entry["local"])).resolve()
        return entry.get("git") if isinstance(entry, Mapping) else None

    with edit_yaml(packages_file(dbt.project_directory)) as document:
        listed = document.data.get("packages")
        places = [place(entry) for entry in listed] if isinstance(listed, list) else []
        if place(package) not in places:
            document.append(["packages"], package)
        elif "revision" in package:
            document.set(
                ["packages", places.index(place(package)), "revision"], package["revision"]
            )


def _package(dbt: Dbt, plugin: Plugin) -> dict[str, str] | None:
    if not plugin.pip_url:
        return None
    folder = dbt.context.workspace.project.root / expand(plugin.pip_url, dbt.variables)
    if (folder / "dbt_project.yml").exists():
        return {"local": os.path.relpath(folder, dbt.project_directory)}
    # A variable stays one, so that no credential is written to the file.
    url = re.sub(r"\$\{(\w+)\}|\$([A-Z][A-Z0-9_]*)", r"{{ env_var('\1\2') }}", plugin.pip_url)
    url = url.removeprefix("git+")
    match = _REVISION.fullmatch(url)
    return match.groupdict() if match else {"git": url}


def _resolve_transform(
    context: RunContext, plugin: Plugin, pipeline: Mapping[str, str] | None
) -> ResolvedPlugin:
    """Resolve a transform, and refuse a secret in its vars, which end up in a committed file."""
    transform = context.resolve(plugin, pipeline)
    resolved = transform.settings.value_of("_vars")
    for key, part in resolved.parts.items():
        was_expanded = part.source is not None and part.source.value != part.value
        if was_expanded and context.masker.mask_values(part.value) != part.value:
            raise ConfigurationError(
                f"The var '{key}' of the {plugin} would put a secret in a dbt file.",
                "Have dbt read it instead, with {{ env_var('NAME') }}.",
                part.source.location if part.source else None,
            )
    return transform


def _vars(transform: ResolvedPlugin) -> dict[str, Any]:
    resolved = transform.settings.value_of("_vars")
    return nest(resolved.value) if resolved.parts else dict(resolved.value or {})
