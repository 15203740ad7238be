"""All that we take from Dagster and its libraries beyond their top-level exports."""

from collections.abc import Callable, Set
from functools import cache, cached_property
from typing import Any

import dagster as dg
from dagster._core.definitions.assets.graph.asset_graph import AssetGraph
from dagster._core.definitions.assets.job.asset_layer import AssetLayer, AssetLayerData
from dagster._core.definitions.dependency import NodeHandle
from dagster._core.definitions.metadata.metadata_value import ObjectMetadataValue
from dagster._core.execution.plan.objects import TypeCheckData
from dagster._core.execution.plan.outputs import StepOutputData, StepOutputHandle
from dagster._core.selector.subset_selector import AssetSelectionData
from dagster.components.utils.translation import TranslationFnResolver
from dagster_shared.error import SerializableErrorInfo

__all__ = [
    "AssetGraph",
    "AssetLayer",
    "AssetLayerData",
    "AssetSelectionData",
    "NodeHandle",
    "ObjectMetadataValue",
    "SerializableErrorInfo",
    "TranslationFnResolver",
    "WideAssetsDefinition",
    "celery_internals",
    "expect_no_more_outputs",
    "keep_output_keys",
    "release_downstream",
]


class WideAssetsDefinition(dg.AssetsDefinition):
    """A definition that works its keys out once, where Dagster's does so for each output."""

    @cached_property
    def asset_and_check_keys(self) -> Set[dg.AssetKey | dg.AssetCheckKey]:
        return super().asset_and_check_keys


def keep_output_keys(context: dg.OpExecutionContext) -> None:
    """Have this step list its assets once, where Dagster lists them all for each of its results."""
    step = context.get_step_execution_context()
    step.get_output_asset_keys = cache(step.get_output_asset_keys)  # type: ignore[method-assign]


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


def celery_internals() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The loop that runs a plan, and what submits one step. dagster-celery is an extra."""
    from dagster_celery.core_execution_loop import core_celery_execution_loop
    from dagster_celery.executor import _submit_task

    return core_celery_execution_loop, _submit_task
