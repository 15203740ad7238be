"""Refusing to load on several machines that would each keep their own state and locks."""

from __future__ import annotations

import dagster as dg

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.runtime.runner import Runner

_DISTRIBUTED_EXECUTORS = ("celery", "k8s", "docker", "dask", "ecs")
_REMOTE_LAUNCHERS = ("K8s", "Docker", "Ecs")
_HINT = "Set database_uri to a PostgreSQL database, and keep state there or in an object store."


def check_that_state_is_shared(context: dg.OpExecutionContext, runner: Runner) -> None:
    if runner.workspace.storage.is_shared:
        return
    executor = context.job_def.executor_def.name
    if any(word in executor for word in _DISTRIBUTED_EXECUTORS):
        raise ConfigurationError(
            f"The {executor} executor runs steps on several machines, which cannot share "
            "this project's state and locks.",
            _HINT,
        )
    instance = context.instance
    launcher = instance.get_ref().run_launcher_data if instance.is_persistent else None
    if launcher and any(word in launcher.class_name for word in _REMOTE_LAUNCHERS):
        message = "Each run has its own container, so it may not see another's state or locks."
        runner.warn(Problem(message, _HINT))
