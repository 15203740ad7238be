"""Running one process on the user's own standard input and output."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable
from subprocess import Popen

from meltano_dagster.masking.masker import Masker
from meltano_dagster.processes.cancellation import POLL_SECONDS, Cancellation
from meltano_dagster.processes.guard import Command, Guard, signal_group
from meltano_dagster.processes.pipes import EXIT_POLL_SECONDS, TextOutlet, transfer

_KILL_AFTER_SECONDS = 20.0


def run_attached(
    command: Command,
    guard: Guard,
    masker: Masker,
    cancellation: Cancellation,
    write_stderr: Callable[[str], None],
) -> int:
    """Run a command, and return its exit code as a shell would. Its stdout stays as it is."""
    stderr = TextOutlet(masker, write_stderr)
    own_group = not _has_terminal()
    send = signal_group if own_group else Popen.send_signal
    try:
        process = guard.start(
            command, stdin=None, stdout=None, stderr=stderr.writer, own_group=own_group
        )
        stderr.close_writer()
        kill_at = math.inf
        while process.poll() is None:
            transfer([stderr], [], POLL_SECONDS if stderr.is_open else EXIT_POLL_SECONDS)
            if time.monotonic() - stderr.last_read > POLL_SECONDS:
                stderr.flush()
            if cancellation.reason and kill_at == math.inf:
                send(process, signal.SIGTERM)
                kill_at = time.monotonic() + _KILL_AFTER_SECONDS
            elif time.monotonic() > kill_at:
                send(process, signal.SIGKILL)
        stderr.drain()
        if own_group:
            guard.release(process, keep_descendants=process.returncode == 0)
    finally:
        stderr.close()
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
