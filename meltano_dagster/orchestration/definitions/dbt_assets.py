"""The assets of a dbt plugin: models, seeds and snapshots, with tests as their checks."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import dagster as dg

from meltano_dagster.dbt.commands import DbtBuild
from meltano_dagster.dbt.selection import annotated_selection
from meltano_dagster.orchestration.attributes import (
    annotated_deps,
    automation_condition,
    code_reference,
    freshness_policy,
    owners_and_tags,
    retry_policy,
    step_options,
    with_cause,
)
from meltano_dagster.orchestration.definitions.assets import multi_asset
from meltano_dagster.orchestration.execution.dbt_steps import build_selected, check_freshness
from meltano_dagster.orchestration.execution.launch import Launch
from meltano_dagster.orchestration.execution.resource import MeltanoResource
from meltano_dagster.orchestration.execution.step import as_failure
from meltano_dagster.orchestration.project import DbtGraph, ProjectAssets
from meltano_dagster.orchestration.translator import group_name
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.plugin import Plugin


def build_dbt_assets(
    project_assets: ProjectAssets, plugin: Plugin, graph: DbtGraph | None, name: str
) -> list[dg.AssetsDefinition]:
    """A step that builds the plugin's models, and one that checks its sources' freshness.

    A dbt project that cannot be shown model by model is one asset, which says why.
    """
    if graph and graph.plugin is not plugin:
        return []
    if graph is None or graph.error:
        error = graph.error if graph else project_assets.prepared.errors.get(plugin.name)
        return [_whole_project(project_assets, plugin, name, error)]
    define = partial(_definition, project_assets, plugin)
    specs = [spec for node, spec in graph.specs.items() if node in graph.own]
    tests, sources = list[dg.AssetCheckSpec](), list[dg.AssetCheckSpec]()
    for node, checks in graph.checks.items():
        if node in graph.own:
            (sources if node.startswith("source.") else tests).extend(checks)
    definitions = []
    if specs or tests:
        definitions.append(define(name, "build", specs, tests, partial(build_selected, graph)))
    if sources:
        work = partial(check_freshness, graph)
        definitions.append(define(f"{name}_freshness", "source freshness", [], sources, work))
    return definitions


def _definition(
    project_assets: ProjectAssets,
    plugin: Plugin,
    name: str,
    command: str,
    specs: Collection[dg.AssetSpec],
    checks: Collection[dg.AssetCheckSpec],
    work: Callable[[Launch], Iterator[Any]],
) -> dg.AssetsDefinition:
    is_partitioned = any(spec.partitions_def for spec in specs)

    @multi_asset(
        specs,
        checks,
        name=name,
        retry_policy=retry_policy(plugin.annotations),
        description=f"`dbt {command}`, with `{plugin.name}`.",
        backfill_policy=dg.BackfillPolicy.single_run() if is_partitioned else None,
        **step_options(plugin),
    )
    def step(context: dg.OpExecutionContext, meltano: MeltanoResource) -> Iterator[Any]:
        with as_failure():
            yield from work(meltano.launch(context, project_assets))

    return step


def _whole_project(
    project_assets: ProjectAssets, plugin: Plugin, name: str, error: str | None
) -> dg.AssetsDefinition:
    cause = plugin.problem or error
    remark = (
        with_cause("It could not be prepared", cause)
        if cause
        else "Run `meltano-dagster prepare` to make each of its models an asset."
    )
    key = project_assets.prefixed(dg.AssetKey(plugin.name))
    spec = dg.AssetSpec(
        key,
        description=f"The whole dbt project of `{plugin.name}`.\n\n{remark}",
        group_name=group_name(plugin.annotations.group or plugin.name),
        kinds={"dbt"},
        metadata=code_reference(plugin.location),
        deps=sorted({*_loaded_before(project_assets, plugin), *annotated_deps(plugin.annotations)}),
        automation_condition=automation_condition(plugin),
        freshness_policy=freshness_policy(plugin.annotations),
        **owners_and_tags(plugin.annotations, plugin.location),
    )

    def build(launch: Launch) -> Iterator[Any]:
        selection = annotated_selection(plugin.annotations.select, plugin.annotations.exclude)
        list(launch.run(DbtBuild(plugin, selection)))
        yield dg.MaterializeResult(asset_key=key)

    return _definition(project_assets, plugin, name, "build", [spec], [], build)


def _loaded_before(project_assets: ProjectAssets, plugin: Plugin) -> set[dg.AssetKey]:
    """The streams that a job loads before it runs this dbt, for want of a manifest to ask."""
    keys: set[dg.AssetKey] = set()
    for job in project_assets.project.jobs:
        loaded: list[dg.AssetKey] = []
        for block in valid_blocks(project_assets.project, job):
            if isinstance(block, Pair):
                loaded += project_assets.keys(block.extractor, block.loader)
            elif block.plugin is plugin:
                keys.update(loaded)
    return keys
