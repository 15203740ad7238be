"""The assets of a dbt plugin: models, seeds and snapshots, with tests as their checks."""

from collections.abc import Callable, Collection, Iterator, Set
from dataclasses import replace
from functools import partial
from typing import Any

import dagster as dg

from meltano_dagster.dbt import log
from meltano_dagster.dbt.commands import DbtBuild
from meltano_dagster.dbt.manifest import (
    EVERYTHING,
    is_enabled_test,
    is_microbatch,
    parents_of,
    runnable_nodes,
    selection_arguments,
    source_arguments,
    upstream_of,
)
from meltano_dagster.dbt.order import BuildOrder
from meltano_dagster.dbt.selection import annotated_selection
from meltano_dagster.errors import ConfigurationError, PluginFailedError, Problem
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
from meltano_dagster.orchestration.definitions.dbt_graph import DbtGraph
from meltano_dagster.orchestration.definitions.dbt_partitions import (
    REBUILT_WHOLE,
    window_arguments,
    window_variables,
)
from meltano_dagster.orchestration.execution.resource import Launch, MeltanoResource
from meltano_dagster.orchestration.execution.results import as_result
from meltano_dagster.orchestration.execution.step import as_failure
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.orchestration.translator import group_name
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.plugin import Plugin

_Work = Callable[[dg.OpExecutionContext, Launch], Iterator[Any]]

_BY_AUTOMATION = "dagster/from_automation_condition"
_STALE_GRAPH = "If the dbt project has changed, run `meltano-dagster prepare` and reload."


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
        definitions.append(define(name, "build", specs, tests, partial(_build, graph)))
    if sources:
        work = partial(_check_freshness, graph)
        definitions.append(define(f"{name}_freshness", "source freshness", [], sources, work))
    return definitions


def _definition(
    project_assets: ProjectAssets,
    plugin: Plugin,
    name: str,
    command: str,
    specs: Collection[dg.AssetSpec],
    checks: Collection[dg.AssetCheckSpec],
    work: _Work,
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
            yield from work(context, meltano.launch(context, project_assets))

    return step


def _selected(graph: DbtGraph, context: dg.OpExecutionContext) -> set[str]:
    assets, checks = context.selected_asset_keys, context.selected_asset_check_keys
    return {node for node, spec in graph.specs.items() if spec.key in assets} | {
        node for node, each in graph.checks.items() if any(check.key in checks for check in each)
    }


def _build(graph: DbtGraph, context: dg.OpExecutionContext, launch: Launch) -> Iterator[Any]:
    """Build what is selected. A node that fails stops only those downstream of it."""
    chosen = _selected(graph, context)
    defined = {n for n in (*graph.specs, *graph.checks) if not n.startswith("source.")} & graph.own
    is_whole = chosen == defined
    wanted = chosen | _tests_that_come_along(graph, context, chosen, is_whole)
    window, windowed = _window(graph, context, chosen)
    partly_built = _partly_built(graph, window, windowed)
    order = BuildOrder(graph.manifest, _built_by(graph))
    passes = order.passes(wanted, windowed)
    # dbt goes through every node for each that is named, and this builds new models too.
    is_everything = (
        is_whole and len(passes) == 1 and graph.own >= runnable_nodes(graph.manifest).keys()
    )

    unseen, failed, failures = set(chosen), set[str](), []
    for nodes in passes:
        if not (nodes := nodes - order.stopped_by(failed) if failed else nodes):
            continue
        selection = EVERYTHING if is_everything else selection_arguments(graph.manifest, nodes)
        block = DbtBuild(graph.plugin, selection, partly_built=partly_built)
        if window and not nodes.isdisjoint(windowed):
            has_batches = any(is_microbatch(graph.manifest["nodes"][n]) for n in nodes & windowed)
            bounds = window_arguments(window) if has_batches else []
            block = replace(
                block, selection=[*bounds, *selection], variables=window_variables(window)
            )
        try:
            for node in launch.dbt_nodes(block):
                unseen.discard(log.node_of(node))
                failed.update([log.node_of(node)] if log.has_failed(node) else ())
                yield from (as_result(context, event) for event in graph.events(node))
        except PluginFailedError as error:
            if failed.isdisjoint(nodes):  # dbt itself has failed, as when it cannot parse.
                raise
            failures.append(error)
            failed |= unseen & nodes
    if failures:
        raise PluginFailedError("\n".join(map(str, failures)))
    if unseen:
        message = f"dbt did not run {', '.join(sorted(unseen))}."
        if not is_everything:  # A model that has moved is missed by its old name.
            raise ConfigurationError(message, _STALE_GRAPH)
        context.log.warning(str(Problem(message, _STALE_GRAPH)))  # All that is left was built.


def _tests_that_come_along(
    graph: DbtGraph, context: dg.OpExecutionContext, chosen: Set[str], is_whole: bool
) -> set[str]:
    """Tests that are no checks run with what they read, and a source's before what reads it.

    A source's tests are checks on its stream, which automation does not select with a model. Only
    a person who has left out some of the models' own checks is taken to want no others.
    """
    nodes = runnable_nodes(graph.manifest)
    tests = {
        unique_id: parents_of(node)
        for unique_id, node in nodes.items()
        if unique_id in graph.own and (is_enabled_test(node) or unique_id.startswith("unit_test."))
    }
    present = {*graph.own, *graph.manifest["sources"]} if is_whole else chosen
    along = {t for t, read in tests.items() if t not in graph.checks and present >= {*read}}
    along -= {test for test in along if not (is_whole or tests[test])}

    left_out = (test for test in graph.checks if test not in chosen and test in tests)
    picks_checks = any(chosen >= {*tests[test]} for test in left_out)
    if picks_checks and _BY_AUTOMATION not in context.run.tags:
        return along
    parents = (
        parent for node in chosen & graph.specs.keys() for parent in upstream_of(nodes, node)
    )
    sources = {parent for parent in parents if parent.startswith("source.")}
    return along | {test for test, read in tests.items() if read and sources >= {*read}}


def _built_by(graph: DbtGraph) -> dict[str, str]:
    by_key = {spec.key: node for node, spec in graph.specs.items()}
    sources = graph.manifest["sources"]
    return {each: by_key[key] for each in sources for key in graph.keys[each] if key in by_key}


def _window(
    graph: DbtGraph, context: dg.OpExecutionContext, chosen: Set[str]
) -> tuple[dg.TimeWindow | None, set[str]]:
    """The time that the run's partitions span, and the chosen models that are partitioned."""
    partitions = {n: s.partitions_def for n, s in graph.specs.items() if n in chosen}
    windowed = {node for node, each in partitions.items() if each}
    if not (windowed and context.has_partitions):
        return None, set()
    windows, keys = partitions[min(windowed)], context.partition_key_range
    assert isinstance(windows, dg.TimeWindowPartitionsDefinition)
    first, last = map(windows.time_window_for_partition_key, (keys.start, keys.end))
    return dg.TimeWindow(first.start, last.end), windowed


def _partly_built(graph: DbtGraph, window: dg.TimeWindow | None, windowed: Set[str]) -> list[str]:
    """The models that a full refresh would rebuild, and that have partitions outside the window."""

    def is_at_risk(node: str) -> bool:
        config, windows = graph.manifest["nodes"][node]["config"], graph.specs[node].partitions_def
        assert window
        assert isinstance(windows, dg.TimeWindowPartitionsDefinition)
        ends = (windows.get_first_partition_window(), windows.get_last_partition_window())
        return (
            config.get("materialized") not in REBUILT_WHOLE
            and config.get("full_refresh") is not False
            and any(end and not window.start <= end.start < window.end for end in ends)
        )

    return sorted(filter(is_at_risk, windowed))


def _check_freshness(
    graph: DbtGraph, context: dg.OpExecutionContext, launch: Launch
) -> Iterator[Any]:
    """A stale source fails its check, and not the step."""
    unseen = _selected(graph, context)
    selection = source_arguments(graph.manifest, unseen)
    block = DbtBuild(graph.plugin, selection, subcommand=("source", "freshness"))
    try:
        for node in launch.dbt_nodes(block):
            unseen.discard(log.node_of(node))
            yield from (as_result(context, event) for event in graph.events(node))
    except PluginFailedError:
        if unseen:
            raise
    if unseen:
        raise ConfigurationError(f"dbt did not check {', '.join(sorted(unseen))}.", _STALE_GRAPH)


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

    def build(_: dg.OpExecutionContext, launch: Launch) -> Iterator[Any]:
        selection = annotated_selection(plugin.annotations.select, plugin.annotations.exclude)
        list(launch.run(DbtBuild(plugin, selection)))
        yield dg.MaterializeResult(asset_key=key)

    return _definition(project_assets, plugin, name, "build", [spec], [], build)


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
