"""Our side of a process in a plugin's own environment, which answers requests."""

from __future__ import annotations

import json
import select
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from meltano_dagster.processes.cancellation import POLL_SECONDS
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import launch_command, python_script
from meltano_dagster.settings.resolver import ResolvedPlugin

# The plugin's environment lacks this package, so the process is imported from its folder.
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); "
    "from in_plugin.{module} import Server; from in_plugin.requests import serve; "
    "del sys.path[0]; sys.path = [path for path in sys.path if path]; serve(Server)"
)
_IMPORT_SECONDS = 120


class CannotLookError(Exception):
    """A look that cannot be made. Its text completes "It is not verified, because ..."."""


class UnreachableError(CannotLookError):
    """No connection could be made, so that another request is no use for now."""


class SilenceError(UnreachableError):
    """No answer came in time."""


def serving_command(
    context: RunContext, plugin: ResolvedPlugin, module: str, *arguments: object
) -> Command | None:
    """The command that runs a module of `in_plugin` with a Singer plugin's Python and variables.

    Its `Server` gets the plugin's script, its config and `arguments`. None if the plugin is no
    Python script: a wrapper may change the config or the environment, and so the database.
    """
    own = launch_command(context, plugin)
    found = python_script(own)
    if found is None:
        return None
    python, script = found
    words = [Path(__file__).parent, script, own.argv[2], *arguments]
    return replace(own, argv=[*python, "-c", _START.format(module=module), *map(str, words)])


class RequestProcess:
    """A running process that answers requests about a `subject`, such as "the source"."""

    def __init__(self, context: RunContext, command: Command, subject: str) -> None:
        self._context, self._subject = context, subject
        self._process = context.guard.start(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self._import_seconds = _IMPORT_SECONDS
        self.is_stopped = False

    def ask(self, name: str, *arguments: Any, seconds: float, is_cancellable: bool = True) -> Any:
        """The answer, or a `CannotLookError` with no secret in it. With none, the process ends."""
        assert self._process.stdin
        with suppress(BrokenPipeError):  # Then its output has ended too.
            request = json.dumps([name, arguments], default=asdict)
            self._process.stdin.write(f"{request}\n".encode())
            self._process.stdin.flush()
        try:
            answer = json.loads(self._next_line(seconds, is_cancellable))
        except ValueError:
            self.stop()
            raise UnreachableError(f"the process that asks {self._subject} ended early") from None
        self._import_seconds = 0
        if "error" not in answer:
            return answer["value"]
        reason = self._context.masker.mask(answer["error"])
        raise UnreachableError(reason) if answer["is_lasting"] else CannotLookError(reason)

    def stop(self) -> None:
        if self.is_stopped:
            return
        self.is_stopped = True
        self._context.guard.release(self._process, keep_descendants=False)
        for pipe in filter(None, [self._process.stdin, self._process.stdout]):
            with suppress(BrokenPipeError):
                pipe.close()

    def _next_line(self, seconds: float, is_cancellable: bool) -> bytes:
        assert self._process.stdout
        deadline = time.monotonic() + self._import_seconds + seconds
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        while not waiting.poll(POLL_SECONDS * 1000):
            if is_cancellable and self._context.cancellation.reason:
                self.stop()
                self._context.cancellation.raise_if_requested()
            if time.monotonic() > deadline:
                self.stop()
                raise SilenceError(f"{self._subject} gave no answer in {seconds:g} s")
        return self._process.stdout.readline()
