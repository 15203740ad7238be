"""Our side of a process in a plugin's own environment, which answers requests."""

from __future__ import annotations

import json
import select
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from meltano_dagster.processes.cancellation import POLL_SECONDS
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import python_script

# The plugin's environment lacks this package, so the process is imported from its folder.
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from in_plugin.{module} import main; "
    "del sys.path[0]; sys.path = [path for path in sys.path if path]; main()"
)
IMPORT_SECONDS = 120


class CannotLookError(Exception):
    """A look that cannot be made. Its text completes "It is not verified, because ..."."""


class UnreachableError(CannotLookError):
    """No connection could be made, so that another request is no use for now."""


def serving_command(plugin: Command, module: str, *arguments: object) -> Command | None:
    """The command that runs a module of `in_plugin` with a Singer plugin's Python and variables.

    Its `main` gets the plugin's script, its config file and `arguments`. None if the plugin is no
    Python script: a wrapper may change the config or the environment, and so the database.
    """
    found = python_script(plugin)
    if found is None:
        return None
    python, script = found
    words = [Path(__file__).parent, script, plugin.argv[2], *arguments]
    return replace(plugin, argv=[*python, "-c", _START.format(module=module), *map(str, words)])


class RequestProcess:
    """A running process whose first answer is unasked, and each other one is to a request."""

    def __init__(self, context: RunContext, command: Command) -> None:
        self._context = context
        self._process = context.guard.start(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.is_stopped = False

    def send(self, name: str, *arguments: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # Then its output has ended too.
            self._process.stdin.write(f"{json.dumps([name, arguments])}\n".encode())
            self._process.stdin.flush()

    def answer(self, seconds: float, *, is_cancellable: bool = True) -> Any:
        """The next answer. With none, the process is stopped, for a `TimeoutError` or `EOFError`.

        A request that failed raises `CannotLookError`, with no secret in its text.
        """
        assert self._process.stdout
        output, deadline = self._process.stdout, time.monotonic() + seconds
        waiting = select.poll()
        waiting.register(output, select.POLLIN)
        while not waiting.poll(POLL_SECONDS * 1000):
            if is_cancellable and self._context.cancellation.reason:
                self.stop()
                self._context.cancellation.raise_if_requested()
            if time.monotonic() > deadline:
                self.stop()
                raise TimeoutError
        try:
            answer = json.loads(output.readline())
        except ValueError:
            self.stop()
            raise EOFError from None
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
