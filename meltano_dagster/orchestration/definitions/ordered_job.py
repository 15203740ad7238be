"""A job whose steps run in a fixed order, and whose assets Dagster knows.

Dagster's jobs of assets take their order from lineage, and have no place for a step that makes no
asset. Giving them the order as extra dependencies would put those in each materialization's
provenance, and so show the assets as out of date. So this is a chain of ops, with the *asset
layer* by which Dagster maps a job's outputs to assets. The run then plans those assets, and they
list the job, show as in progress and fail with it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import dagster as dg
from msgspec import Struct

from meltano_dagster.orchestration.execution.history import materialization
from meltano_dagster.orchestration.internals import (
    DONE_OUTPUT,
    IMPLICIT_JOB,
    AssetAwareJob,
    CheckSpec,
    EntityKey,
    WideAssetsDefinition,
    assets_of,
    expect_no_more_outputs,
    observations_in,
    ops_in_order,
    output_name,
    planned_by_step,
    planned_step_tags,
    step_name,
    step_tags,
    succeeded_steps,
)
from meltano_dagster.orchestration.names import unique

_AFTER = "after"
_UNSELECTED = "meltano/unselected"
_MADE_AGAIN = "Made by one task of a job, in which a later task is to make it again."


class OrderedStep(Struct, frozen=True):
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
    checks = {output_name(spec): spec for spec in specs}
    outputs = {each: dg.Out(dg.Nothing, is_required=False) for each in sorted([*assets, *checks])}

    def compute(context: dg.OpExecutionContext) -> Iterator[Any]:
        if _UNSELECTED not in step_tags(context) or _is_left_over(context):
            yield from _materialized_by_last_task(context, work(context))
        else:
            context.log.info("This task is left out, since it makes none of the selected assets.")
        expect_no_more_outputs(context)
        yield dg.Output(None, DONE_OUTPUT)

    op = dg.op(
        name=op_name,
        ins={_AFTER: dg.In(dg.Nothing)},
        out={DONE_OUTPUT: dg.Out(dg.Nothing), **outputs},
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
    job, own = context.job_def, step_name(context)
    names = list(ops_in_order(job))
    later = {*names[names.index(own) + 1 :]}.intersection(context.run.step_keys_to_execute or names)
    planners = {key: name for name, made in planned_by_step(job).items() for key in made.keys}
    awaited = {key for key, name in planners.items() if name == own}
    for event in events:
        if isinstance(event, dg.AssetMaterialization):
            awaited.discard(event.asset_key)
            if planners.get(event.asset_key) in later:
                event = dg.AssetObservation(event.asset_key, _MADE_AGAIN, event.metadata)
        yield event
    # This task may turn out not to make one, as when its mapping drops the stream.
    seen = observations_in(context.instance, context.run_id) if awaited else ()
    made = {each.asset_key: each.metadata for each in seen if each.description == _MADE_AGAIN}
    yield from (materialization(key, made[key]) for key in sorted(awaited & made.keys()))


def _is_left_over(context: dg.OpExecutionContext) -> bool:
    """Whether this run re-executes one that was to do this step, and has not.

    Re-executing from asset failure selects the assets that are missing, and knows of no other task.
    """
    instance, name = context.instance, step_name(context)
    run: dg.DagsterRun | None = context.run
    while run and run.parent_run_id and (run := instance.get_run_by_id(run.parent_run_id)):
        steps = planned_step_tags(instance, run)
        if steps is None or name in succeeded_steps(instance, run.run_id):
            return False
        if name in steps and _UNSELECTED not in steps[name]:
            return True
    return False


def ordered_job(name: str, steps: Sequence[OrderedStep], **options: Any) -> dg.JobDefinition:
    graph = _graph(name, {step.name: step.op for step in steps})
    planned = {step.name: step.planned for step in steps if step.planned}
    return _OrderedJob.of(graph, planned, **options)


def is_partial(job: dg.JobDefinition, run: dg.DagsterRun) -> bool:
    """Whether a run was launched for only some of a job's assets or steps."""
    if run.asset_selection or run.asset_check_selection:
        return set(run.asset_selection or ()) < assets_of(job)
    steps = ops_in_order(job)
    return bool(run.op_selection) and len(run.resolved_op_selection or steps) < len(steps)


def first_choice_job(jobs: Iterable[object]) -> Any:
    """A plain job of assets that sorts before all of these, or None if there is no need of one.

    The UI materializes assets with the first job that has them. That is Dagster's own, unless a
    name starts with a capital or a digit: then a click on one asset would run that job's commands.
    """
    early = [
        job
        for job in jobs
        if isinstance(job, _OrderedJob) and planned_by_step(job) and job.name < IMPLICIT_JOB
    ]
    if not early:
        return None
    first = min(job.name for job in early)
    zeros = len(first) - len(first.lstrip("0")) + 1
    planned = [made for job in early for made in planned_by_step(job).values()]
    keys = {key for made in planned for key in made.keys}
    checks = {key for made in planned for key in made.check_keys}
    return dg.define_asset_job(
        f"{'0' * zeros}_assets_of_{first}",
        dg.AssetSelection.assets(*keys) | dg.AssetSelection.checks(*checks),
        description=f"Materializes assets by themselves, without the other tasks of `{first}`.",
    )


def _graph(
    name: str, ops: Mapping[str, dg.OpDefinition], unselected: Collection[str] = ()
) -> dg.GraphDefinition:
    """A chain of ops, which are given by the names of their steps."""
    dependencies: dict[Any, Any] = {}
    before: dict[str, dg.DependencyDefinition] = {}
    for step, op in ops.items():
        tags = {_UNSELECTED: "true"} if step in unselected else None
        dependencies[dg.NodeInvocation(op.name, step, tags)] = before
        before = {_AFTER: dg.DependencyDefinition(step, DONE_OUTPUT)}
    return dg.GraphDefinition(name, node_defs=list(ops.values()), dependencies=dependencies)


class _OrderedJob(AssetAwareJob):
    """A job that keeps its own steps when it is launched for assets, as the UI always does.

    For all of its assets, every step runs. For some, the steps that make them run, in order, and
    the others pass unless they are left over from a run that this one re-executes.
    """

    def graph_for(
        self, assets: Set[dg.AssetKey], planned: Mapping[str, dg.AssetsDefinition]
    ) -> dg.GraphDefinition:
        ops, outputs = ops_in_order(self), {unique(*key.path) for key in assets}
        idle = [name for name, op in ops.items() if outputs.isdisjoint(op.outs)]
        return _graph(self.name, ops, set(idle) - planned.keys())
