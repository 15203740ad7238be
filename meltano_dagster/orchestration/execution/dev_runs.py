"""The runs of `dev`: stopping them with it, and closing those that an earlier one left behind.

Dagster leaves a run whose process has gone as "Started" for ever, and its schedule waits for it.
"""

from __future__ import annotations

import os
import signal
import socket
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import dagster as dg

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.orchestration.internals import (
    code_module_of,
    end_run,
    instance_at,
    mark_as_stopping,
    process_of,
    server_socket_of,
)

_UNFINISHED = ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")


def unfinished_runs(instance: dg.DagsterInstance, job: str | None = None) -> list[dg.DagsterRun]:
    statuses = [dg.DagsterRunStatus[name] for name in _UNFINISHED]
    records = instance.get_run_records(dg.RunsFilter(job_name=job, statuses=statuses))
    return [record.dagster_run for record in records]


class DevRuns:
    """The unfinished runs in a Dagster home. Unless it `is_private`, others may have runs there."""

    def __init__(self, home: Path, *, is_private: bool) -> None:
        hint = "Correct DAGSTER_HOME, or the dagster.yaml in that folder."
        if not home.is_dir():
            raise ConfigurationError(f"Dagster's home, {home}, is no folder.", hint)
        self._exits = ExitStack()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # `dagster dev` is about to give the same ones.
                self._instance = self._exits.enter_context(instance_at(str(home)))
        except Exception as error:  # noqa: BLE001  (The file may name any storage at all.)
            raise ConfigurationError(
                f"Dagster cannot use its home, {home}: {error}", hint
            ) from None
        self._is_private = is_private
        self._interrupted: set[str] = set()

    def close(self) -> None:
        self._exits.close()

    def interrupt(self, session: int) -> bool:
        """Stop the runs in a session of processes, as the UI would. Tell whether any is left."""
        is_any_left = False
        for run in self._unfinished():
            with suppress(ProcessLookupError, PermissionError):
                if not (pid := process_of(self._instance, run)) or os.getsid(pid) != session:
                    continue
                is_any_left = True
                # A second interrupt would land in the middle of its orderly stop.
                if run.run_id not in self._interrupted:
                    self._interrupted.add(run.run_id)
                    if run.status is not dg.DagsterRunStatus.CANCELING:
                        mark_as_stopping(self._instance, run, "`dev` is stopping.")
                        os.kill(pid, signal.SIGINT)
        return is_any_left

    def end_abandoned(self, *, as_failed: bool) -> list[str]:
        """End each run whose process is gone, and return their IDs as the UI shortens them."""
        message = "Its process was gone when `dev` started." if as_failed else "`dev` has stopped."
        abandoned = [run for run in self._unfinished() if not self._is_alive(run)]
        for run in abandoned:
            end_run(self._instance, run, message, as_failed=as_failed)
        return [run.run_id[:8] for run in abandoned]

    def _unfinished(self) -> list[dg.DagsterRun]:
        runs = unfinished_runs(self._instance)
        of_dev = [run for run in runs if code_module_of(run).startswith("meltano_dagster.")]
        return runs if self._is_private else of_dev

    def _is_alive(self, run: dg.DagsterRun) -> bool:
        """Whether a run's code server, or else its process, is there. A pid may be reused."""
        try:
            if path := server_socket_of(run):
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.connect(path)
            elif pid := process_of(self._instance, run):
                os.kill(pid, 0)
            else:
                return False
        except OSError as error:
            return isinstance(error, PermissionError)
        return True
