"""What mappers print. They see data in clear, and one that fails may quote it."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from meltano_dagster.errors import PluginFailedError
from meltano_dagster.load.transfer import rule_probe
from meltano_dagster.processes.chain import Link
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Output
from meltano_dagster.runtime.launching import launch_command, python_script
from meltano_dagster.settings.resolver import ResolvedPlugin

_MOST_LINES = 2000
_RULE = rf"(?m)^{rule_probe.MARK}(.*)$"
# The last line of Python's traceback starts with the error's type.
_ERROR = r"(?m)^(?:\w+\.)*(\w+(?:Error|Exception))\b(.*)"
# The SDK and transform-field raise these of a config and a schema, and so quote no value.
_OF_THE_CONFIG = (
    "StreamMapConfigError",
    "InvalidTransformationException",
    "UnsupportedTransformationTypeException",
)


def mapper_command(context: RunContext, mapper: ResolvedPlugin) -> Command:
    """The command that runs a mapper, such that it names a rule of `stream_maps` which raises."""
    command = launch_command(context, mapper)
    found = python_script(command) if mapper.config().get("stream_maps") else None
    if found is None:
        return command
    python, script = found
    probe = Path(rule_probe.__file__)
    return replace(command, argv=[*python, str(probe), str(script), *command.argv[1:]])


class MapperOutput:
    """The last lines of a transfer's mappers, which wait until it is known how those ended."""

    def __init__(self, context: RunContext, mappers: Sequence[ResolvedPlugin]) -> None:
        self._context = context
        self._lines: dict[str, deque[str]] = {
            mapper.plugin.name: deque(maxlen=_MOST_LINES) for mapper in mappers
        }

    def keeps(self, plugin: str, text: str) -> bool:
        if plugin in self._lines:
            self._lines[plugin].extend(text.splitlines())
        return plugin in self._lines

    def release(self, private: Collection[str]) -> None:
        """Log them. Those of the `private` plugins go only to a terminal."""
        for plugin, lines in self._lines.items():
            if lines and plugin in private:
                self._context.show_on_terminal(Output(plugin, "\n".join(lines)))
            elif lines:
                self._context.emit(Output(plugin, "\n".join(lines)))

    def failure(self, link: Link, mapper: ResolvedPlugin) -> PluginFailedError:
        """A mapper's failure, with the rule and the type of error in place of its last lines."""
        text = "\n".join(self._lines[link.name])
        where = f"the mapping '{mapper.plugin.active_mapping}'"
        with suppress(IndexError, ValueError, TypeError):
            stream, rule = json.loads(re.findall(_RULE, text)[-1])
            where = f"the rule '{rule}' for '{stream}' of {where}"
        for kind, message in re.findall(_ERROR, text)[-1:]:
            where += f" ({kind}{message if kind in _OF_THE_CONFIG else ''})"
        return PluginFailedError(
            f"'{link.name}' {link.ending}, in {where}.",
            "What it printed may hold personal data, so it is not stored. To see it, run the pair "
            "in a terminal.",
            exit_code=link.failure().exit_code,
            code="mapper-failed",
        )
