"""The assets of a dbt plugin: models, seeds and snapshots, with tests as their checks."""

from collections.abc import Iterator, Sequence
from typing import Any

import dagster as dg
from dagster_dbt import dbt_assets

from meltano_dagster.dbt.selection import selection_arguments
from meltano_dagster.errors import Problem
from meltano_dagster.operations.prepared import dbt_directory
from meltano_dagster.orchestration.assets import as_code
from meltano_dagster.orchestration.attributes import (
    code_reference,
    owners_and_tags,
    report,
    retry_policy,
)
from meltano_dagster.orchestration.dbt_graph import DbtGraph
from meltano_dagster.orchestration.launch import as_result
from meltano_dagster.orchestration.resource import MeltanoResource
from meltano_dagster.orchestration.scope import Scope
from meltano_dagster.orchestration.step import as_failure, op_context
from meltano_dagster.orchestration.translator import group_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.blocks import CommandBlock, Pair, scan_blocks
from meltano_dagster.runtime.dbt import PARSE_CACHE
from meltano_dagster.runtime.installing import lock_missing
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.transforms import dbt_for_assets

_UNIQUE_ID = "dagster_dbt/unique_id"


def build_dbt_assets(
    scope: Scope, plugin: Plugin, graph: DbtGraph | None, name: str
) -> list[dg.AssetsDefinition | dg.AssetSpec]:
    """A dbt project that cannot be shown model by model is one asset, which says why."""
    if graph is None:
        return [_whole_project(scope, plugin, name, scope.prepared.errors.get(plugin.name))]
    if graph.plugin is not plugin or not graph.built_nodes():
        return []
    try:
        return [_models(scope, graph, name), *_unlinked_sources(graph)]
    except dg.DagsterInvalidDefinitionError as error:
        report(
            Problem(f"Dagster refuses the models of the {plugin}: {error}", None, plugin.location)
        )
        return [_whole_project(scope, plugin, name, str(error))]


def _models(scope: Scope, graph: DbtGraph, name: str) -> dg.AssetsDefinition:
    @dbt_assets(
        manifest=graph.manifest,
        name=name,
        dagster_dbt_translator=graph.translator,
        retry_policy=retry_policy(graph.plugin.annotations),
    )
    def models(context: dg.AssetExecutionContext, meltano: MeltanoResource) -> Iterator[Any]:
        chosen = {nodes[key] for key in context.selected_asset_keys}
        chosen |= {tests[key] for key in context.selected_asset_check_keys}
        is_whole = len(chosen) == len(nodes) + len(tests)
        selection = [] if is_whole else selection_arguments(graph.manifest, chosen, tests.values())
        with as_failure():
            for ended in meltano.launch(context, scope).run(
                _builder(scope, graph.plugin, selection)
            ):
                for event in graph.events(ended.event):
                    yield as_result(op_context(context), event)

    nodes = {spec.key: spec.metadata[_UNIQUE_ID] for spec in models.specs}
    tests = {spec.key: spec.metadata[_UNIQUE_ID] for spec in models.check_specs}
    return models


def _unlinked_sources(graph: DbtGraph) -> Iterator[dg.AssetSpec]:
    specs = {}
    for source, note in graph.translator.notes.items():
        if node := graph.manifest["sources"].get(source):
            specs[graph.key(source)] = dg.AssetSpec(
                graph.key(source),
                description=f"{node.get('description') or ''}\n\n{note}".strip(),
                group_name=graph.translator.get_group_name(node),
                metadata=graph.translator.get_metadata(node),
            )
    return iter(specs.values())


def _whole_project(
    scope: Scope, plugin: Plugin, name: str, error: str | None
) -> dg.AssetsDefinition:
    cause = str(plugin.problem) if plugin.problem else error
    remark = (
        f"**It could not be prepared:**\n\n{as_code(cause)}"
        if cause
        else "Run `meltano-dagster prepare` to make each of its models an asset."
    )
    key = scope.prefixed(dg.AssetKey(plugin.name))
    spec = dg.AssetSpec(
        key,
        description=f"The whole dbt project of `{plugin.name}`.\n\n{remark}",
        group_name=group_name(plugin.annotations.group or plugin.name),
        kinds={"dbt"},
        metadata=code_reference(plugin.location),
        deps=_loaded_before(scope, plugin),
        **owners_and_tags(plugin.annotations, plugin.location),
    )

    @dg.multi_asset(name=name, specs=[spec], retry_policy=retry_policy(plugin.annotations))
    def project(context: dg.AssetExecutionContext, meltano: MeltanoResource) -> Iterator[Any]:
        with as_failure():
            list(meltano.launch(context, scope).run(_builder(scope, plugin, [])))
        yield dg.MaterializeResult(asset_key=key)

    return project


def _loaded_before(scope: Scope, plugin: Plugin) -> set[dg.AssetKey]:
    """With no manifest to say what dbt reads, the order in the project's jobs must do."""
    keys: set[dg.AssetKey] = set()
    for job in scope.project.jobs:
        loaded: list[dg.AssetKey] = []
        for block in scan_blocks(scope.project, [job]):
            if isinstance(block, Pair):
                loaded += scope.keys(block.extractor, block.loader)
            elif isinstance(block, CommandBlock) and block.plugin is plugin:
                keys.update(loaded)
    return keys


def _builder(scope: Scope, plugin: Plugin, selection: Sequence[str]) -> Any:
    def build(runner: Runner) -> None:
        lock_missing(runner, [plugin])
        with runner.logged(plugin.name):
            dbt = dbt_for_assets(runner, runner.workspace.project.plugin(plugin.name, plugin.type))
            cache = dbt_directory(runner.workspace, plugin.name) / PARSE_CACHE
            dbt.run_reporting(["build", *dbt.project_arguments, *selection], None, cache)

    return build
