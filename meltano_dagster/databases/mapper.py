"""A plugin's own code, asked what its maps make of a stream's name and schema."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cached_property

from meltano_dagster.databases.process import CannotLookError, RequestProcess, serving_command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import Json

_SECONDS = 120


class RealMapper:
    """A process in the plugin's environment. It starts when first asked, and ends with the run."""

    def __init__(self, context: RunContext, plugin: ResolvedPlugin) -> None:
        self._context, self._plugin = context, plugin
        self._lock = threading.Lock()  # Shards ask at the same time.

    def ask(self, stream: str, schema: Json) -> Sequence[tuple[str, Json]] | None:
        """The name and schema of each stream that one becomes, or None if it does not say."""
        with self._lock:
            process = self._process
            if process is None or process.is_stopped:
                return None
            try:
                outputs = process.ask("mapped", stream, schema, seconds=_SECONDS)
            except CannotLookError:
                return None
        return [(name, each) for name, each in outputs]

    @cached_property
    def _process(self) -> RequestProcess | None:
        command = serving_command(self._context, self._plugin, "maps")
        if command is None:
            return None
        process = RequestProcess(self._context, command, "the mapper")
        self._context.at_exit(process.stop)
        return process
