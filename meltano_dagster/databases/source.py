"""The source's connection: our side of the process in the extractor's environment."""

from __future__ import annotations

import threading
from functools import cached_property
from pathlib import PurePath
from typing import Any

from meltano_dagster.databases.process import (
    CannotLookError,
    RequestProcess,
    UnreachableError,
    serving_command,
)
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import launch_command, python_script
from meltano_dagster.settings.resolver import ResolvedPlugin

# In the script that an installer writes for MeltanoLabs' tap-postgres, and for no other variant.
_ENTRY_POINT = "from tap_postgres.tap import TapPostgres"
_SECONDS = 120


class SourceConnection:
    """Our way to ask an extractor's database, through the extractor's own connector.

    Its process starts with the first request, or with `start`. Threads take turns with it.
    """

    def __init__(self, context: RunContext, extractor: ResolvedPlugin) -> None:
        self._context = context
        self._extractor = extractor
        self._lock = threading.RLock()
        self._process: RequestProcess | None = None

    def __enter__(self) -> SourceConnection:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @cached_property
    def is_known(self) -> bool:
        """Whether the installed extractor is MeltanoLabs' tap-postgres. This starts nothing."""
        if PurePath(self._extractor.plugin.executable).name != "tap-postgres":
            return False
        found = python_script(launch_command(self._context, self._extractor))
        return found is not None and _ENTRY_POINT in found[1].read_text(errors="replace")

    @cached_property
    def obstacle(self) -> str | None:
        """What keeps a known extractor from being asked, such as an old release. This connects."""
        try:
            self.ask("server_version")
        except UnreachableError:
            raise
        except CannotLookError as error:
            return str(error)
        return None

    def start(self) -> None:
        """Start its process and do not wait, so that its imports pass during other work."""
        with self._lock:
            if self._process and not self._process.is_stopped:
                return
            command = serving_command(self._context, self._extractor, "extractors")
            if command is None or not self.is_known:
                raise CannotLookError("the extractor is not one whose database can be asked")
            self._process = RequestProcess(self._context, command, "the source")

    def stop(self) -> None:
        """End its process, and so any transaction of its. A later request starts another."""
        if self._process:
            self._process.stop()

    def ask(
        self, name: str, *arguments: Any, seconds: float = _SECONDS, is_cancellable: bool = True
    ) -> Any:
        """The answer to a request, as in_plugin/extractors.py finds it, or `CannotLookError`."""
        with self._lock:
            self.start()
            assert self._process
            return self._process.ask(
                name, *arguments, seconds=seconds, is_cancellable=is_cancellable
            )
