"""A job whose steps run in a fixed order, and whose assets Dagster knows.

Dagster's jobs of assets take their order from lineage, and have no place for a step that makes no
asset. Giving them the order as extra dependencies would put those in each materialization's
provenance, and so show the assets as out of date. So this is a chain of ops, with the *asset
layer* by which Dagster maps a job's outputs to assets. The run then plans those assets, and they
list the job, show as in progress and fail with it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, cast

import dagster as dg
from dagster import JobDefinition  # AssetSelectionData looks this name up in its caller's module.

from meltano_dagster.orchestration.execution.results import materialization
from meltano_dagster.orchestration.internals import (
    AssetGraph,
    AssetLayer,
    AssetLayerData,
    AssetSelectionData,
    NodeHandle,
    WideAssetsDefinition,
    expect_no_more_outputs,
)
from meltano_dagster.orchestration.names import CheckSpec, unique

EntityKey = dg.AssetKey | dg.AssetCheckKey

_AFTER, _DONE = "after", "result"
_DAGSTERS_OWN = "__ASSET_JOB"
_UNSELECTED = "meltano/unselected"
_MADE_AGAIN = "Made by one task of a job, in which a later task is to make it again."


@dataclass(frozen=True)
class OrderedStep:
    """An op, the name that it has in its job, and what it is planned to make."""

    name: str
    op: dg.OpDefinition
    planned: dg.AssetsDefinition | None


def ordered_step(
    name: str,
    work: Callable[[dg.OpExecutionContext], Iterator[Any]],
    makes: Collection[EntityKey],
    made_later: Collection[EntityKey],
    op_name: str,
    **options: Any,
) -> OrderedStep:
    """A step whose `work` reports with plain events, so the next waits for none in particular.

    Dagster takes one plan for a key in a run, so the last of the steps that make a key plans it.
    """
    assets = {unique(*key.path): key for key in makes if isinstance(key, dg.AssetKey)}
    planned = {output: key for output, key in assets.items() if key not in made_later}
    specs = (
        CheckSpec(key.name, asset=key.asset_key)
        for key in makes
        if isinstance(key, dg.AssetCheckKey) and key not in made_later
    )
    checks = {spec.get_python_identifier(): spec for spec in specs}
    outputs = {each: dg.Out(dg.Nothing, is_required=False) for each in sorted([*assets, *checks])}

    def compute(context: dg.OpExecutionContext) -> Iterator[Any]:
        if _UNSELECTED not in context.op.tags or _is_left_over(context):
            yield from _materialized_by_last_task(context, work(context))
        else:
            context.log.info("This task is left out, since it makes none of the selected assets.")
        expect_no_more_outputs(context)
        yield dg.Output(None, _DONE)

    op = dg.op(
        name=op_name,
        ins={_AFTER: dg.In(dg.Nothing)},
        out={_DONE: dg.Out(dg.Nothing), **outputs},
        **options,
    )(compute)
    if not (planned or checks):
        return OrderedStep(name, op, None)
    definition = WideAssetsDefinition(
        node_def=op,
        specs=[dg.AssetSpec(key) for key in planned.values()],
        keys_by_output_name=planned,
        check_specs_by_output_name=checks,
        can_subset=True,
    )
    return OrderedStep(name, op, definition)


def _materialized_by_last_task(
    context: dg.OpExecutionContext, events: Iterator[Any]
) -> Iterator[Any]:
    """A task's events, with an observation for each asset that a later task is to make again.

    An asset that a run has materialized stays green, whatever fails afterwards.
    """
    job, own = context.job_def, context.op_handle.name
    names = [node.name for node in job.nodes_in_topological_order]
    later = {*names[names.index(own) + 1 :]}.intersection(context.run.step_keys_to_execute or names)
    planners = {k: d.node_handle.name for d in job.asset_layer.data for k in d.assets_def.keys}
    awaited = {key for key, name in planners.items() if name == own}
    for event in events:
        if isinstance(event, dg.AssetMaterialization):
            awaited.discard(event.asset_key)
            if planners.get(event.asset_key) in later:
                event = dg.AssetObservation(event.asset_key, _MADE_AGAIN, event.metadata)
        yield event
    # This task may turn out not to make one, as when its mapping drops the stream.
    kind = dg.DagsterEventType.ASSET_OBSERVATION
    entries = context.instance.all_logs(context.run_id, of_type=kind) if awaited else ()
    seen = (entry.get_dagster_event().asset_observation_data.asset_observation for entry in entries)
    made = {each.asset_key: each.metadata for each in seen if each.description == _MADE_AGAIN}
    yield from (materialization(key, made[key]) for key in sorted(awaited & made.keys()))


def _is_left_over(context: dg.OpExecutionContext) -> bool:
    """Whether this run re-executes one that was to do this step, and has not.

    Re-executing from asset failure selects the assets that are missing, and knows of no other task.
    """
    instance, name = context.instance, context.op_handle.name
    run: dg.DagsterRun | None = context.run
    while run and run.parent_run_id and (run := instance.get_run_by_id(run.parent_run_id)):
        ended = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_SUCCESS)
        if any(entry.step_key == name for entry in ended) or not run.execution_plan_snapshot_id:
            return False
        plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
        steps = (step for step in plan.steps if step.key in plan.step_keys_to_execute)
        if any(step.key == name and _UNSELECTED not in (step.tags or {}) for step in steps):
            return True
    return False


def ordered_job(name: str, steps: Sequence[OrderedStep], **options: Any) -> JobDefinition:
    return _OrderedJob(graph_def=_graph(name, steps), asset_layer=_layer(steps), **options)


def is_partial(job: JobDefinition, run: dg.DagsterRun) -> bool:
    """Whether a run was launched for only some of a job's assets or steps."""
    if run.asset_selection or run.asset_check_selection:
        return set(run.asset_selection or ()) < job.asset_layer.selected_asset_keys
    return bool(run.op_selection) and len(run.resolved_op_selection or job.nodes) < len(job.nodes)


def first_choice_job(jobs: Iterable[object]) -> Any:
    """A plain job of assets that sorts before all of these, or None if there is no need of one.

    The UI materializes assets with the first job that has them. That is Dagster's own, unless a
    name starts with a capital or a digit: then a click on one asset would run that job's commands.
    """
    early = [
        job
        for job in jobs
        if isinstance(job, _OrderedJob) and job.asset_layer.data and job.name < _DAGSTERS_OWN
    ]
    if not early:
        return None
    first = min(job.name for job in early)
    zeros = len(first) - len(first.lstrip("0")) + 1
    keys = {key for job in early for key in job.asset_layer.selected_asset_keys}
    checks = {key for job in early for key in job.asset_layer.asset_graph.asset_check_keys}
    return dg.define_asset_job(
        f"{'0' * zeros}_assets_of_{first}",
        dg.AssetSelection.assets(*keys) | dg.AssetSelection.checks(*checks),
        description=f"Materializes assets by themselves, without the other tasks of `{first}`.",
    )


def _graph(
    name: str, steps: Sequence[OrderedStep], unselected: Collection[str] = ()
) -> dg.GraphDefinition:
    tags = {each: {_UNSELECTED: "true"} for each in unselected}
    inputs = [{}, *({_AFTER: dg.DependencyDefinition(step.name, _DONE)} for step in steps[:-1])]
    return dg.GraphDefinition(
        name,
        node_defs=[step.op for step in steps],
        dependencies={
            dg.NodeInvocation(step.op.name, step.name, tags.get(step.name)): after
            for step, after in zip(steps, inputs, strict=True)
        },
    )


def _layer(steps: Sequence[OrderedStep]) -> AssetLayer:
    data = [
        AssetLayerData(node_handle=NodeHandle(step.name, None), assets_def=step.planned)
        for step in steps
        if step.planned
    ]
    planned = [each.assets_def for each in data]
    # Dagster looks up each output's asset, whether or not it is selected.
    others = [
        dg.AssetSpec(key)
        for each in planned
        for key in each.node_keys_by_output_name.values()
        if key not in each.keys
    ]
    graph = AssetGraph.from_assets(
        [*planned, *([dg.AssetsDefinition(specs=others)] if others else [])]
    )
    return _Layer(data=data, asset_graph=graph)


class _Layer(AssetLayer):
    """An asset layer in which a step also has the output that the next one waits for."""

    def downstream_dep_assets_and_checks(
        self, node_handle: NodeHandle, output_name: str
    ) -> set[EntityKey]:
        if output_name == _DONE:
            return set(self.get_selected_entity_keys_for_node(node_handle))
        return super().downstream_dep_assets_and_checks(node_handle, output_name)


class _OrderedJob(JobDefinition):
    """A job that keeps its own steps when it is launched for assets, as the UI always does.

    For all of its assets, every step runs. For some, the steps that make them run, in order, and
    the others pass unless they are left over from a run that this one re-executes.
    """

    def get_subset(
        self,
        *,
        op_selection: Iterable[str] | None = None,
        asset_selection: Set[dg.AssetKey] | None = None,
        asset_check_selection: Set[dg.AssetCheckKey] | None = None,
    ) -> JobDefinition:
        if not (asset_selection or asset_check_selection):
            return super().get_subset(op_selection=op_selection)
        assets, own = set(asset_selection or ()), self.asset_layer.selected_asset_keys
        if others := sorted(key.to_user_string() for key in assets - own):
            raise dg.DagsterInvalidSubsetError(f"The job '{self.name}' does not make {others[0]}.")
        selection = AssetSelectionData(
            asset_selection=assets, asset_check_selection=asset_check_selection, parent_job_def=self
        )
        if assets and assets == own:
            return self._copy(_subset_selection_data=selection)
        parts = {
            each.node_handle.name: part
            for each in self.asset_layer.data
            for part in [each.assets_def.subset_for(assets, asset_check_selection)]
            # A test of a stream is no reason to run the whole dbt command that has it.
            if (part.keys if assets else part.check_keys)
        }
        if not parts:
            raise dg.DagsterInvalidSubsetError(f"The job '{self.name}' has none of these checks.")
        steps = [
            OrderedStep(node.name, cast("dg.OpDefinition", node.definition), parts.get(node.name))
            for node in self.nodes_in_topological_order
        ]
        outputs = {unique(*key.path) for key in assets}
        unselected = [s.name for s in steps if not s.planned and outputs.isdisjoint(s.op.outs)]
        return self._copy(
            graph_def=_graph(self.name, steps, unselected),
            asset_layer=_layer(steps),
            _subset_selection_data=selection,
        )

    def as_ephemeral_job(
        self, *arguments: Any, asset_selection: Sequence[dg.AssetKey] | None = None, **options: Any
    ) -> JobDefinition:
        """The job that `execute_in_process` runs."""
        job = _as_ordered(super().as_ephemeral_job(*arguments, **options))
        return job.get_subset(asset_selection=set(asset_selection or ()))

    def _copy(self, **changes: Any) -> JobDefinition:
        """A changed copy, by which Dagster gives a job its resources, among much else."""
        return _as_ordered(super()._copy(**changes))


def _as_ordered(job: JobDefinition) -> JobDefinition:
    """The job with our class again, since Dagster's copies are always of its own."""
    job.__class__ = _OrderedJob
    return job
