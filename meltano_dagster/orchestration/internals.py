"""All that we use of Dagster and its libraries beyond their documented API.

For this reason pyproject.toml holds them to one minor release. Each use has a test in
`tests/orchestration/test_internals.py`, which says what has moved when a new release moves it.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache, cached_property
from typing import Any, TypeVar

import dagster as dg
from dagster import JobDefinition  # AssetSelectionData looks this name up in its caller's module.
from dagster._core.definitions.assets.graph.asset_graph import AssetGraph
from dagster._core.definitions.assets.job.asset_layer import AssetLayer, AssetLayerData
from dagster._core.definitions.dependency import NodeHandle
from dagster._core.definitions.metadata.metadata_value import ObjectMetadataValue
from dagster._core.events import StepMaterializationData
from dagster._core.execution.plan.objects import TypeCheckData
from dagster._core.execution.plan.outputs import StepOutputData, StepOutputHandle
from dagster._core.log_manager import LOG_RECORD_EVENT_ATTR
from dagster._core.selector.subset_selector import AssetSelectionData
from dagster.components.utils.translation import TranslationFnResolver
from dagster_shared.error import SerializableErrorInfo

from meltano_dagster.orchestration.names import unique

__all__ = ["ObjectMetadataValue", "TranslationFnResolver"]

EntityKey = dg.AssetKey | dg.AssetCheckKey
_Job = TypeVar("_Job", bound="AssetAwareJob")

# Names that Dagster gives meaning to.

IMPLICIT_JOB = "__ASSET_JOB"
AUTOMATION_SENSOR = "default_automation_condition_sensor"
BY_AUTOMATION_TAG = "dagster/from_automation_condition"
DATA_VERSION_TAG = "dagster/data_version"
DBT_TRANSLATOR_KEY = "dagster_dbt/dagster_dbt_translator"
SERVER_TAG = ".dagster/grpc_info"
CELERY_TASK = "execute_plan"
DONE_OUTPUT = "result"


def provenance_tags(
    code_version: str, inputs: Mapping[dg.AssetKey, tuple[str | None, int | None]]
) -> dict[str, str]:
    """What Dagster notes on an output, from each input's data version and storage ID if any."""
    tags = {"dagster/code_version": code_version}
    for key, (version, storage_id) in inputs.items():
        tags[f"dagster/input_data_version/{key.to_user_string()}"] = version or "INITIAL"
        tags[f"dagster/input_event_pointer/{key.to_user_string()}"] = str(storage_id or "NULL")
    return tags


# Definitions


def ran_with_target() -> dg.AutomationCondition[Any]:
    """Whether the run that last made a parent had also selected the asset that asks."""
    return dg.AutomationCondition.executed_with_root_target()


def variable_of(value: object) -> str | None:
    """The variable that a `dg.EnvVar` or a `dg.EnvVar.int` stands for. None for other values."""
    return getattr(value, "env_var_name", None)


def default_config(owner: dg.ResourceDefinition | dg.ConfigMapping | None) -> Mapping[str, Any]:
    """What the user's code has given a resource, or a job as its `config`."""
    schema: Any = owner and owner.config_schema
    value = schema.default_value if schema and schema.default_provided else None
    return value if isinstance(value, Mapping) else {}


def has_time(partitions: dg.PartitionsDefinition[Any] | None) -> bool:
    """Whether these are windows of time, or have those as one of their dimensions."""
    if isinstance(partitions, dg.MultiPartitionsDefinition):
        return partitions.has_time_window_dimension
    return isinstance(partitions, dg.TimeWindowPartitionsDefinition)


def outer_windows(partitions: dg.TimeWindowPartitionsDefinition) -> list[dg.TimeWindow]:
    """The first and the last, if there are any."""
    ends = (partitions.get_first_partition_window(), partitions.get_last_partition_window())
    return list(filter(None, ends))


def resolver_parts(resolver: TranslationFnResolver[Any]) -> tuple[Callable[..., Any], Any]:
    """A resolver's function, and the type that it takes in YAML."""
    return resolver.fn.callable, resolver.model_field_type


class CheckSpec(dg.AssetCheckSpec):
    """A check on an asset whose key may hold any character."""

    def get_python_identifier(self) -> str:
        return output_name(self)


def output_name(check: dg.AssetCheckSpec) -> str:
    return unique(*check.asset_key.path, check.name)


class WideAssetsDefinition(dg.AssetsDefinition):
    """A definition that works its keys out once, where Dagster's does so for each output."""

    @cached_property
    def asset_and_check_keys(self) -> Set[EntityKey]:
        return super().asset_and_check_keys


class AssetAwareJob(JobDefinition):
    """A job of ops whose assets Dagster knows, and which keeps its ops if launched for some.

    Each op has the output `DONE_OUTPUT`, which is of no asset.
    """

    @classmethod
    def of(
        cls: type[_Job],
        graph: dg.GraphDefinition,
        planned: Mapping[str, dg.AssetsDefinition],
        **options: Any,
    ) -> _Job:
        """`planned` has, by the name of a step, the assets and checks that it is to make."""
        return cls(graph_def=graph, asset_layer=_layer(planned), **options)

    def graph_for(
        self, assets: Set[dg.AssetKey], planned: Mapping[str, dg.AssetsDefinition]
    ) -> dg.GraphDefinition:
        """The graph to run for only these assets, of which `planned` is what is left."""
        raise NotImplementedError

    def get_subset(
        self,
        *,
        op_selection: Iterable[str] | None = None,
        asset_selection: Set[dg.AssetKey] | None = None,
        asset_check_selection: Set[dg.AssetCheckKey] | None = None,
    ) -> JobDefinition:
        if not (asset_selection or asset_check_selection):
            return super().get_subset(op_selection=op_selection)
        assets, own = set(asset_selection or ()), assets_of(self)
        if others := sorted(key.to_user_string() for key in assets - own):
            raise dg.DagsterInvalidSubsetError(f"The job '{self.name}' does not make {others[0]}.")
        selection = AssetSelectionData(
            asset_selection=assets, asset_check_selection=asset_check_selection, parent_job_def=self
        )
        if assets and assets == own:
            return self._copy(_subset_selection_data=selection)
        planned = {}
        for name, whole in planned_by_step(self).items():
            part = whole.subset_for(assets, asset_check_selection)
            # A test of a stream is no reason to run the whole dbt command that has it.
            if part.keys if assets else part.check_keys:
                planned[name] = part
        if not planned:
            raise dg.DagsterInvalidSubsetError(f"The job '{self.name}' has none of these checks.")
        return self._copy(
            graph_def=self.graph_for(assets, planned),
            asset_layer=_layer(planned),
            _subset_selection_data=selection,
        )

    def as_ephemeral_job(
        self, *arguments: Any, asset_selection: Sequence[dg.AssetKey] | None = None, **options: Any
    ) -> JobDefinition:
        """The job that `execute_in_process` runs."""
        job = self._as_own(super().as_ephemeral_job(*arguments, **options))
        return job.get_subset(asset_selection=set(asset_selection or ()))

    def _copy(self, **changes: Any) -> JobDefinition:
        """A changed copy, by which Dagster gives a job its resources, among much else."""
        return self._as_own(super()._copy(**changes))

    def _as_own(self, job: JobDefinition) -> JobDefinition:
        """The job with our class again, since Dagster's copies are always of its own."""
        job.__class__ = type(self)
        return job


class _Layer(AssetLayer):
    """An asset layer in which a step also has the output that the next one waits for."""

    def downstream_dep_assets_and_checks(
        self, node_handle: NodeHandle, output_name: str
    ) -> set[EntityKey]:
        if output_name == DONE_OUTPUT:
            return set(self.get_selected_entity_keys_for_node(node_handle))
        return super().downstream_dep_assets_and_checks(node_handle, output_name)


def _layer(planned: Mapping[str, dg.AssetsDefinition]) -> AssetLayer:
    data = [
        AssetLayerData(node_handle=NodeHandle(name, None), assets_def=definition)
        for name, definition in planned.items()
    ]
    definitions = list(planned.values())
    # Dagster looks up each output's asset, whether or not it is selected.
    unselected = [
        dg.AssetSpec(key)
        for each in definitions
        for key in each.node_keys_by_output_name.values()
        if key not in each.keys
    ]
    if unselected:
        definitions.append(dg.AssetsDefinition(specs=unselected))
    return _Layer(data=data, asset_graph=AssetGraph.from_assets(definitions))


def planned_by_step(job: JobDefinition) -> dict[str, dg.AssetsDefinition]:
    return {each.node_handle.name: each.assets_def for each in job.asset_layer.data}


def assets_of(job: JobDefinition) -> Set[dg.AssetKey]:
    return job.asset_layer.selected_asset_keys


def ops_in_order(job: JobDefinition) -> dict[str, Any]:
    """A job's ops, by the names of their steps."""
    return {node.name: node.definition for node in job.nodes_in_topological_order}


def module_of(executor: dg.ExecutorDefinition) -> str:
    """The module that makes an executor, however it has been configured or renamed."""
    return str(executor.executor_creation_fn.__module__)


CeleryWatch = Callable[[Any, Set[str], Callable[[Exception], str]], Any]
"""Gives what is to stand for a step's result, from that, its resources' keys and a way to fail."""


def with_celery_watch(
    executor: dg.ExecutorDefinition, watch_of: Callable[[dg.DagsterRun], CeleryWatch]
) -> dg.ExecutorDefinition:
    """The executor with a watch on each of its runs, if it is Celery's, and else unchanged."""
    if module_of(executor) != "dagster_celery.executor":
        return executor
    create: Any = executor.executor_creation_fn
    return dg.ExecutorDefinition(
        "celery",  # Not the name that it was configured with: a refusal names it.
        executor.config_schema,  # type: ignore[arg-type]  # As its own `configured` does.
        executor.get_requirements,
        lambda context: _WatchingExecutor(create(context), watch_of),
        executor.description,
    )


class _WatchingExecutor(dg.Executor):
    """dagster-celery's executor, whose loop gets each step's result through a watch."""

    def __init__(self, celery: Any, watch_of: Callable[[dg.DagsterRun], CeleryWatch]) -> None:
        self._retries, self.app_args, self._watch_of = celery.retries, celery.app_args, watch_of

    @property
    def retries(self) -> Any:
        return self._retries

    def execute(self, plan_context: Any, execution_plan: Any) -> Iterator[dg.DagsterEvent]:
        # dagster-celery is an extra.
        from dagster_celery.core_execution_loop import core_celery_execution_loop
        from dagster_celery.executor import _submit_task

        watch = self._watch_of(plan_context.dagster_run)

        def submit(app: Any, context: Any, step: Any, queue: str, rank: int, known: Any) -> Any:
            def fail(error: Exception) -> str:
                """The event that fails the step, or retries it, as a worker would return that."""
                told = SerializableErrorInfo(str(error), [], type(error).__name__)
                failed = context.for_step(step)
                event = self.log_failure_or_retry_event_after_error(failed, told, known)
                return dg.serialize_value(event)

            op = plan_context.job.get_definition().get_node(step.node_handle).definition
            result = _submit_task(app, context, step, queue, rank, known)  # type: ignore[no-untyped-call]
            return watch(result, op.required_resource_keys, fail)

        yield from core_celery_execution_loop(plan_context, execution_plan, submit)  # type: ignore[no-untyped-call]


# Within a step


class DagsterExecutionInterruptedError(dg.DagsterError, dg.DagsterExecutionInterruptedError):
    """An interrupt that is not retried, as a plain one is: Dagster lets its own errors through.

    It has the plain one's name, which is how the multiprocess executor knows an interrupt.
    """


def op_context(context: dg.OpExecutionContext | dg.AssetExecutionContext) -> dg.OpExecutionContext:
    return getattr(context, "op_execution_context", context)  # type: ignore[arg-type]


def step_tags(context: dg.OpExecutionContext) -> Mapping[str, str]:
    """The op's tags, with those that it has as this step of its job."""
    return context.op.tags


def step_name(context: dg.OpExecutionContext) -> str:
    return context.op_handle.name


def key_of_resource(context: dg.OpExecutionContext, resource: object) -> str | None:
    resources = context.resources.original_resource_dict
    return next((key for key, each in resources.items() if each is resource), None)


def run_of_input(context: dg.InputContext) -> tuple[dg.DagsterInstance, str]:
    return context.instance, context.step_context.run_id


def keep_output_keys(context: dg.OpExecutionContext) -> None:
    """Have this step list its assets once, where Dagster lists them all for each of its results."""
    step = context.get_step_execution_context()
    step.get_output_asset_keys = cache(step.get_output_asset_keys)  # type: ignore[method-assign]


def hide_stacks(context: dg.OpExecutionContext, raiser: Callable[..., Any]) -> None:
    """Have this step tell of what a function raises without a stack, which would only bury it."""

    def without_stack(record: logging.LogRecord) -> bool:
        event = getattr(record, LOG_RECORD_EVENT_ATTR, None)
        error = getattr(event and event.event_specific_data, "error", None)
        chain = list(filter(None, [error, error and error.cause]))  # A retry wraps it.
        if chain and f", in {raiser.__name__}\n" in "".join(chain[-1].stack[-1:]):
            for each in chain:
                each.stack.clear()
        return True

    context.log.addFilter(without_stack)


def expect_no_more_outputs(context: dg.OpExecutionContext) -> None:
    """End a step whose checks were plain events, without a log line that lists each as missing."""
    context.log.addFilter(lambda record: "did not yield or return expected" not in str(record.msg))


def release_downstream(context: dg.OpExecutionContext, key: dg.AssetKey) -> dg.DagsterEvent:
    """An asset's output with no materialization, so that the steps which read it still run."""
    step = context.get_step_execution_context()
    handle = StepOutputHandle(step.step.key, context.assets_def.get_output_name_for_asset_key(key))
    # The UI cannot show an output that has no type check.
    checked = TypeCheckData(True, handle.output_name)  # type: ignore[no-untyped-call]
    return dg.DagsterEvent.step_output_event(step, StepOutputData(handle, checked))


# The instance and its runs


def instance_at(home: str) -> dg.DagsterInstance:
    return dg.DagsterInstance.from_config(home)


def latest_records(
    instance: dg.DagsterInstance, keys: Sequence[dg.AssetKey]
) -> list[dg.EventLogRecord]:
    """The last materialization of each of these assets that has one, in one query."""
    assets = instance.get_asset_records(keys) if keys else []
    return list(filter(None, (each.asset_entry.last_materialization_record for each in assets)))


def run_launcher_name(instance: dg.DagsterInstance) -> str | None:
    launcher = instance.get_ref().run_launcher_data if instance.is_persistent else None
    return launcher.class_name if launcher else None


def planned_step_tags(
    instance: dg.DagsterInstance, run: dg.DagsterRun
) -> dict[str, Mapping[str, str]] | None:
    """The tags of each step that a run was to execute, or None if it has no plan."""
    if not run.execution_plan_snapshot_id:
        return None
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    return {
        step.key: step.tags or {} for step in plan.steps if step.key in plan.step_keys_to_execute
    }


def succeeded_steps(instance: dg.DagsterInstance, run_id: str) -> set[str | None]:
    ended = instance.all_logs(run_id, of_type=dg.DagsterEventType.STEP_SUCCESS)
    return {entry.step_key for entry in ended}


def observations_in(instance: dg.DagsterInstance, run_id: str) -> list[dg.AssetObservation]:
    entries = instance.all_logs(run_id, of_type=dg.DagsterEventType.ASSET_OBSERVATION)
    return [entry.get_dagster_event().asset_observation_data.asset_observation for entry in entries]


def process_of(instance: dg.DagsterInstance, run: dg.DagsterRun) -> int | None:
    started = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.RUN_START)
    return started[-1].get_dagster_event().pid if started else None


def mark_as_stopping(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    instance.report_run_canceling(run, message)


def end_run(
    instance: dg.DagsterInstance, run: dg.DagsterRun, message: str, *, as_failed: bool
) -> None:
    """End a run whose process is gone, and free its places in the pools."""
    report = instance.report_run_failed if as_failed else instance.report_run_canceled
    report(run, message)
    if instance.event_log_storage.supports_global_concurrency_limits:
        instance.event_log_storage.free_concurrency_slots_for_run(run.run_id)


def code_module_of(run: dg.DagsterRun) -> str:
    """The module that a run's definitions came from, or "" if they came from none."""
    pointer = run.job_code_origin and run.job_code_origin.repository_origin.code_pointer
    return str(getattr(pointer, "module", ""))


def server_socket_of(run: dg.DagsterRun) -> str | None:
    """The socket of the code server that launched a run, or that a waiting one came from."""
    if SERVER_TAG in run.tags:
        return str(json.loads(run.tags[SERVER_TAG]).get("socket") or "")
    origin = run.remote_job_origin and run.remote_job_origin.repository_origin
    return getattr(origin and origin.code_location_origin, "socket", None)


class _WholeJob(JobDefinition):
    """A job whose runs may select assets that it does not make."""

    def get_subset(self, **_: Any) -> JobDefinition:
        return self


def store_ended_run(
    instance: dg.DagsterInstance, job_name: str, selection: Set[dg.AssetKey]
) -> Callable[[dg.AssetMaterialization], None]:
    """Store a run that had selected some assets, and return what adds a materialization to it.

    It is over from the start and plans nothing, so it can neither hang nor wake a sensor.
    """
    graph = dg.GraphDefinition(job_name, node_defs=[dg.op(name="command_line")(lambda: None)])
    job, status = _WholeJob(graph_def=graph), dg.DagsterRunStatus.SUCCESS
    run = instance.create_run_for_job(job, status=status, asset_selection=selection)

    def add(event: dg.AssetMaterialization) -> None:
        kind, data = dg.DagsterEventType.ASSET_MATERIALIZATION.value, StepMaterializationData(event)
        told = dg.DagsterEvent(kind, job_name, event_specific_data=data, message=event.description)
        instance.report_dagster_event(told, run.run_id)

    return add


def store_failed_run(
    instance: dg.DagsterInstance, run_id: str, job: JobDefinition, message: str
) -> None:
    """Store, once, a run of a job that has failed elsewhere. Nothing else turns its assets red."""
    if instance.has_run(run_id):
        return
    tags = {"dagster/max_retries": "0"}  # No code location has the job.
    run = instance.create_run_for_job(job, run_id=run_id, tags=tags)
    started = dg.DagsterEvent(dg.DagsterEventType.RUN_START.value, job.name)
    instance.report_dagster_event(started, run_id)
    instance.report_run_failed(run, message)
