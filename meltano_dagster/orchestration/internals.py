"""All that we take from Dagster and its libraries beyond their top-level exports."""

from collections.abc import Callable
from typing import Any

from dagster._core.definitions.metadata.metadata_value import ObjectMetadataValue
from dagster_dbt.core.dbt_cli_event import DbtCoreCliEventMessage
from dagster_shared.error import SerializableErrorInfo

__all__ = [
    "DbtCoreCliEventMessage",
    "ObjectMetadataValue",
    "SerializableErrorInfo",
    "celery_internals",
]


def celery_internals() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The loop that runs a plan, and what submits one step. dagster-celery is an extra."""
    from dagster_celery.core_execution_loop import core_celery_execution_loop
    from dagster_celery.executor import _submit_task

    return core_celery_execution_loop, _submit_task
