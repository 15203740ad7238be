"""The assets of a dbt plugin: models, seeds and snapshots, with tests as their checks."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import dagster as dg

from meltano_dagster.dbt.commands import DbtBuild
from meltano_dagster.dbt.log import node_of
from meltano_dagster.dbt.manifest import EVERYTHING, selection_arguments
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.orchestration.attributes import (
    code_reference,
    owners_and_tags,
    retry_policy,
    with_cause,
)
from meltano_dagster.orchestration.definitions.assets import multi_asset
from meltano_dagster.orchestration.definitions.dbt_graph import DbtGraph
from meltano_dagster.orchestration.execution.resource import MeltanoResource
from meltano_dagster.orchestration.execution.results import as_result
from meltano_dagster.orchestration.execution.step import as_failure
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.orchestration.translator import group_name
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.plugin import Plugin


def build_dbt_assets(
    project_assets: ProjectAssets, plugin: Plugin, graph: DbtGraph | None, name: str
) -> list[dg.AssetsDefinition]:
    """A dbt project that cannot be shown model by model is one asset, which says why."""
    if graph and graph.plugin is not plugin:
        return []
    if graph is None or graph.error:
        error = graph.error if graph else project_assets.prepared.errors.get(plugin.name)
        return [_whole_project(project_assets, plugin, name, error)]
    return [_models(project_assets, graph, name)] if graph.specs else []


def _models(project_assets: ProjectAssets, graph: DbtGraph, name: str) -> dg.AssetsDefinition:
    work = partial(_build_selected, project_assets=project_assets, graph=graph)
    return _definition(name, graph.plugin, graph.specs.values(), graph.checks.values(), work)


def _definition(
    name: str,
    plugin: Plugin,
    specs: Collection[dg.AssetSpec],
    checks: Collection[dg.AssetCheckSpec],
    work: Callable[[dg.OpExecutionContext, MeltanoResource], Iterator[Any]],
) -> dg.AssetsDefinition:
    @multi_asset(
        specs,
        checks,
        name=name,
        retry_policy=retry_policy(plugin.annotations),
        description=f"`dbt build`, with `{plugin.name}`.",
    )
    def build(context: dg.OpExecutionContext, meltano: MeltanoResource) -> Iterator[Any]:
        with as_failure():
            yield from work(context, meltano)

    return build


def _build_selected(
    context: dg.OpExecutionContext,
    meltano: MeltanoResource,
    project_assets: ProjectAssets,
    graph: DbtGraph,
) -> Iterator[Any]:
    selected = {*context.selected_asset_keys, *context.selected_asset_check_keys}
    everything: dict[str, object] = {node: spec.key for node, spec in graph.specs.items()}
    everything |= {node: check.key for node, check in graph.checks.items()}
    chosen = {node for node, key in everything.items() if key in selected}
    is_whole = len(chosen) == len(everything)
    selection = (
        EVERYTHING if is_whole else selection_arguments(graph.manifest, chosen, graph.checks)
    )
    unseen = set(chosen)
    for node in meltano.launch(context, project_assets).dbt_nodes(
        DbtBuild(graph.plugin, selection)
    ):
        unseen.discard(node_of(node))
        for event in graph.events(node):
            yield as_result(context, event)
    if unseen:
        message = f"dbt did not run {', '.join(sorted(unseen))}."
        hint = "If the dbt project has changed, run `meltano-dagster prepare` and reload."
        if not is_whole:
            raise ConfigurationError(message, hint)
        context.log.warning(str(Problem(message, hint)))  # All that there is now has been built.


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
        deps=_loaded_before(project_assets, plugin),
        **owners_and_tags(plugin.annotations, plugin.location),
    )

    def build(context: dg.OpExecutionContext, meltano: MeltanoResource) -> Iterator[Any]:
        list(meltano.launch(context, project_assets).run(DbtBuild(plugin, EVERYTHING)))
        yield dg.MaterializeResult(asset_key=key)

    return _definition(name, plugin, [spec], [], build)


def _loaded_before(project_assets: ProjectAssets, plugin: Plugin) -> set[dg.AssetKey]:
    """With no manifest to say what dbt reads, the order in the project's jobs must do."""
    keys: set[dg.AssetKey] = set()
    for job in project_assets.project.jobs:
        loaded: list[dg.AssetKey] = []
        for block in valid_blocks(project_assets.project, job):
            if isinstance(block, Pair):
                loaded += project_assets.keys(block.extractor, block.loader)
            elif block.plugin is plugin:
                keys.update(loaded)
    return keys
