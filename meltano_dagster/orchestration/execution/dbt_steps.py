"""dbt's steps: building the selected assets or checking sources, and the events of each node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from typing import Any

import dagster as dg
from msgspec.structs import replace

from meltano_dagster.dbt.commands import DbtBuild
from meltano_dagster.dbt.manifest import (
    is_enabled_test,
    is_microbatch,
    is_rebuilt_whole,
    parents_of,
    runnable_nodes,
    upstream_of,
)
from meltano_dagster.dbt.planning import (
    EVERYTHING,
    BuildOrder,
    selection_arguments,
    source_arguments,
)
from meltano_dagster.errors import ConfigurationError, PluginFailedError, Problem
from meltano_dagster.orchestration.execution.facts import ROW_COUNT, of_a_one_off
from meltano_dagster.orchestration.execution.history import (
    COLUMN_LINEAGE,
    AssetHistory,
    materialization,
)
from meltano_dagster.orchestration.execution.launch import Launch
from meltano_dagster.orchestration.execution.results import ONE_OFF, AssetEvent, as_result
from meltano_dagster.orchestration.execution.windows import dbt_arguments, dbt_variables
from meltano_dagster.orchestration.internals import (
    BY_AUTOMATION_TAG,
    outer_windows,
    release_downstream,
)
from meltano_dagster.orchestration.project import DbtGraph
from meltano_dagster.orchestration.translator import COLUMN_SCHEMA
from meltano_dagster.runtime.events import DbtNodeEnded

_STALE_GRAPH = "If the dbt project has changed, run `meltano-dagster prepare` and reload."


def build_selected(graph: DbtGraph, launch: Launch) -> Iterator[Any]:
    """Build and test what is selected. A node that fails stops only those downstream of it."""
    context = launch.context
    chosen = _selected(graph, context)
    defined = {n for n in (*graph.specs, *graph.checks) if not n.startswith("source.")} & graph.own
    is_whole = chosen == defined
    wanted = chosen | _implied_tests(graph, context, chosen, is_whole)
    window, windowed = _window(graph, context, chosen)
    partly_built = sorted(n for n in windowed if window and _is_partly_built(graph, n, window))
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
            bounds = dbt_arguments(window) if has_batches else []
            block = replace(block, selection=[*bounds, *selection], variables=dbt_variables(window))
        try:
            for node in launch.dbt_nodes(block):
                unseen.discard(node.unique_id)
                failed.update([node.unique_id] if node.has_failed else ())
                yield from _step_results(graph, launch, node)
        except PluginFailedError as error:
            if failed.isdisjoint(nodes):  # dbt itself has failed, as when it cannot parse.
                raise
            failures.append(error)
            failed |= unseen & nodes
    if failures:
        raise PluginFailedError("\n".join(map(str, failures)))
    if unseen:
        message = f"dbt did not run {', '.join(sorted(unseen))}."
        # Unless dbt was asked for everything, a model that has only moved is missed too.
        if not is_everything or unseen == chosen:
            raise ConfigurationError(message, _STALE_GRAPH, code="dbt-graph-stale")
        launch.warn(Problem(message, _STALE_GRAPH, code="dbt-graph-stale"))


def check_freshness(graph: DbtGraph, launch: Launch) -> Iterator[Any]:
    """Check the selected sources. A stale one fails its check, and not the step."""
    unseen = _selected(graph, launch.context)
    selection = source_arguments(graph.manifest, unseen)
    block = DbtBuild(graph.plugin, selection, subcommand=("source", "freshness"))
    try:
        for node in launch.dbt_nodes(block):
            unseen.discard(node.unique_id)
            yield from _step_results(graph, launch, node)
    except PluginFailedError:
        if unseen:
            raise
    if unseen:
        raise ConfigurationError(
            f"dbt did not check {', '.join(sorted(unseen))}.", _STALE_GRAPH, code="dbt-graph-stale"
        )


def _step_results(graph: DbtGraph, launch: Launch, node: DbtNodeEnded) -> Iterator[Any]:
    context = launch.context
    for event in launch_events(graph, launch, node):
        yield as_result(context, event)
        is_one_off = isinstance(event, dg.AssetObservation) and event.description == ONE_OFF
        if is_one_off and event.asset_key in context.selected_asset_keys:
            yield release_downstream(context, event.asset_key)


def launch_events(graph: DbtGraph, launch: Launch, node: DbtNodeEnded) -> Iterator[AssetEvent]:
    """A node's events in a step, where a launch may have sent dbt to another warehouse."""
    events = node_events(graph, node, launch.history)
    if not launch.redirects(graph.plugin):
        yield from events
        return
    for event in events:
        if isinstance(event, dg.AssetMaterialization):
            yield dg.AssetObservation(event.asset_key, ONE_OFF, of_a_one_off(event.metadata))
        elif not isinstance(event, dg.AssetCheckEvaluation):
            yield event


def _selected(graph: DbtGraph, context: dg.OpExecutionContext) -> set[str]:
    """The unique IDs of the step's selected assets and checks."""
    assets, checks = context.selected_asset_keys, context.selected_asset_check_keys
    return {node for node, spec in graph.specs.items() if spec.key in assets} | {
        node for node, each in graph.checks.items() if any(check.key in checks for check in each)
    }


def _implied_tests(
    graph: DbtGraph, context: dg.OpExecutionContext, chosen: Set[str], is_whole: bool
) -> set[str]:
    """The tests that run unasked: those that are no checks, and those of the models' sources.

    A source's tests are checks on its stream, which automation does not select with a model. Only
    a person who has left out some of the models' own checks is taken to want no others.
    """
    nodes = runnable_nodes(graph.manifest)
    tests = {
        unique_id: set(parents_of(node))
        for unique_id, node in nodes.items()
        if unique_id in graph.own and (is_enabled_test(node) or unique_id.startswith("unit_test."))
    }
    present = {*graph.own, *graph.manifest["sources"]} if is_whole else chosen
    implied = {
        test
        for test, read in tests.items()
        if test not in graph.checks and read <= present and (read or is_whole)
    }
    left_out = (test for test in graph.checks if test not in chosen and test in tests)
    if (
        any(tests[test] <= chosen for test in left_out)
        and BY_AUTOMATION_TAG not in context.run.tags
    ):
        return implied
    sources = graph.manifest["sources"].keys() & upstream_of(nodes, *(chosen & graph.specs.keys()))
    return implied | {test for test, read in tests.items() if read and read <= sources}


def _built_by(graph: DbtGraph) -> dict[str, str]:
    """For each source that is a table of this project's own, the node that builds it."""
    by_key = {spec.key: node for node, spec in graph.specs.items()}
    sources = graph.manifest["sources"]
    return {each: by_key[key] for each in sources for key in graph.keys[each] if key in by_key}


def _window(
    graph: DbtGraph, context: dg.OpExecutionContext, chosen: Set[str]
) -> tuple[dg.TimeWindow | None, set[str]]:
    """The time that the run's partitions span, and the chosen models that are partitioned."""
    windowed = {node for node in chosen & graph.specs.keys() if graph.specs[node].partitions_def}
    if not (windowed and context.has_partitions):
        return None, set()
    windows, keys = _windows_of(graph, min(windowed)), context.partition_key_range
    first, last = map(windows.time_window_for_partition_key, (keys.start, keys.end))
    return dg.TimeWindow(first.start, last.end), windowed


def _is_partly_built(graph: DbtGraph, unique_id: str, window: dg.TimeWindow) -> bool:
    """Whether a full refresh of this window would cost a model its other partitions."""
    node, windows = graph.manifest["nodes"][unique_id], _windows_of(graph, unique_id)
    return (
        not is_rebuilt_whole(node)
        and node["config"].get("full_refresh") is not False
        and not all(window.start <= each.start < window.end for each in outer_windows(windows))
    )


def _windows_of(graph: DbtGraph, unique_id: str) -> dg.TimeWindowPartitionsDefinition:
    windows = graph.specs[unique_id].partitions_def
    assert isinstance(windows, dg.TimeWindowPartitionsDefinition)  # A model is given no others.
    return windows


def is_of_the_asset(graph: DbtGraph, node: DbtNodeEnded) -> bool:
    """Whether it built the asset's own table, where a variable could have sent it to another."""
    if node.unique_id not in graph.specs or not node.relation:
        return True
    own = graph.manifest["nodes"][node.unique_id].get("relation_name", node.relation)
    return bool(node.relation == own)


def node_events(
    graph: DbtGraph, node: DbtNodeEnded, history: AssetHistory, description: str | None = None
) -> Iterator[AssetEvent]:
    """Dagster's events for a node that has ended. One that is newer than the graph has none."""
    name = node.unique_id
    if node.status == "skipped":
        return
    if name in graph.specs and node.was_built:
        metadata = _result_metadata(node) | _table_metadata(graph, node)
        if lineage := metadata.get(COLUMN_LINEAGE):
            metadata["meltano/column_lineage"] = _lineage_table(lineage, history)
        yield materialization(graph.specs[name].key, metadata, description)
    elif name in graph.specs:
        yield dg.AssetObservation(graph.specs[name].key, node.message, {"status": node.status})
    elif name in graph.checks:
        yield from (_evaluation(check, node) for check in graph.checks[name])
    elif name.startswith("test.") and name in graph.manifest["nodes"]:
        for parent in parents_of(graph.manifest["nodes"][name]):
            if parent in graph.specs or parent in graph.manifest["sources"]:
                for key in graph.keys[parent]:
                    yield dg.AssetObservation(key, node.message or None, _result_metadata(node))


def _evaluation(check: dg.AssetCheckSpec, node: DbtNodeEnded) -> dg.AssetCheckEvaluation:
    is_test, severities = node.unique_id.startswith("test."), dg.AssetCheckSeverity
    return dg.AssetCheckEvaluation(
        asset_key=check.asset_key,
        check_name=check.name,
        passed=node.has_passed,
        severity=severities.WARN if node.status == "warn" else severities.ERROR,
        metadata=_result_metadata(node),
        description=None if node.has_passed and is_test else node.message,
    )


def _result_metadata(node: DbtNodeEnded) -> dict[str, Any]:
    failing_rows = dg.MetadataValue.md(f"````sql\n{node.query}\n````") if node.query else None
    metadata = {
        "unique_id": node.unique_id,
        "invocation_id": node.invocation_id,
        "status": node.status,
        "Execution Duration": node.seconds,
        "dagster_dbt/failed_row_count": node.failures,
        "meltano/max_loaded_at": node.max_loaded_at,
        "meltano/failing_rows": failing_rows,
    }
    return {key: value for key, value in metadata.items() if value is not None}


def _table_metadata(graph: DbtGraph, node: DbtNodeEnded) -> dict[str, Any]:
    """What `include_metadata` asked for, under the names that dagster-dbt gives it."""

    def column_deps(origins: Sequence[Sequence[str]]) -> list[dg.TableColumnDep]:
        found = (
            (key, _as_in_stream(column, graph.stream_columns.get(key, ())))
            for parent, column in origins
            for key in graph.keys.get(parent, ())
        )
        return [dg.TableColumnDep(*each) for each in dict.fromkeys(found)]

    metadata: dict[str, Any] = {} if node.row_count is None else {ROW_COUNT: node.row_count}
    if node.columns:
        documented = graph.manifest["nodes"][node.unique_id].get("columns", {})
        notes = {name.lower(): each.get("description") for name, each in documented.items()}
        metadata[COLUMN_SCHEMA] = dg.TableSchema(
            [dg.TableColumn(n, kind, notes.get(n.lower()) or None) for n, kind in node.columns]
        )
    if node.lineage:
        metadata[COLUMN_LINEAGE] = dg.TableColumnLineage(
            {name: column_deps(origins) for name, origins in node.lineage.items()}
        )
    return metadata


def _lineage_table(lineage: dg.TableColumnLineage, history: AssetHistory) -> dg.TableMetadataValue:
    """Column lineage in a form that can be read, since only Dagster+ draws it."""

    def named(columns: Sequence[dg.TableColumnDep]) -> str:
        return ", ".join(f"{c.asset_key.to_user_string()}.{c.column_name}" for c in columns)

    rows = [
        {
            "column": name,
            "made from": named(lineage.deps_by_column[name]),
            "starts at": named(starts),
        }
        for name, starts in history.origins(lineage)
    ]
    schema = dg.TableSchema([dg.TableColumn(heading) for heading in rows[0]])
    return dg.MetadataValue.table([dg.TableRecord(row) for row in rows], schema)


def _as_in_stream(column: str, names: Sequence[str]) -> str:
    """The stream's name for a column. A loader may respell it, or flatten `a.b` to `a__b`."""

    def bare(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    wanted = () if column in names else (bare(column), bare(column.partition("__")[0]))
    return next((name for each in wanted for name in names if each and bare(name) == each), column)
