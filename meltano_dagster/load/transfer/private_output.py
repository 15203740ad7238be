"""What plugins that apply maps print. They see data in clear, and one that fails may quote it.

A plugin's output waits from the moment when it may quote a value, and is stored only if all ends
well. For a mapper that is its start. An extractor or a loader has errors of its own to show, so
for those it is when a rule raises, unless their rules cannot be watched.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from meltano_dagster.errors import PluginFailedError
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.transfer import rule_probe
from meltano_dagster.processes.chain import Chain, Link
from meltano_dagster.processes.guard import Command
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Output
from meltano_dagster.runtime.launching import python_script

_MOST_LINES = 2000
_MARKED = rf"{rule_probe.MARK}(.*)\n?"
# The last line of Python's traceback starts with the error's type.
_ERROR = r"(?m)^(?:\w+\.)*(\w+(?:Error|Exception))\b(.*)"
# The SDK and transform-field raise these of a config and a schema, and so quote no value.
_OF_THE_CONFIG = (
    "StreamMapConfigError",
    "InvalidTransformationException",
    "UnsupportedTransformationTypeException",
)


class PrivateOutput:
    """The last lines of a transfer's plugins, which wait until it is known how those ended."""

    def __init__(self, context: RunContext, pipeline: Pipeline) -> None:
        self._context, self._pipeline = context, pipeline
        self._lines: dict[str, deque[str]] = {}
        self._failed_rules: dict[str, tuple[str, str]] = {}
        """By plugin, a rule in words and the type of its error."""
        for mapper in pipeline.mappers:
            self._withhold(mapper.plugin.name)

    def watched(self, commands: Sequence[Command]) -> list[Command]:
        """The pipeline's commands, such that each plugin with rules says when one raises."""
        pairs = zip(commands, self._pipeline.all_maps, strict=False)
        return [self._probed(command) if maps.computes else command for command, maps in pairs]

    def keeps(self, plugin: str, text: str) -> bool:
        for marked in re.findall(_MARKED, text):
            self._withhold(plugin)
            with suppress(ValueError, TypeError):
                stream, rule, kind = json.loads(marked)
                self._failed_rules[plugin] = f"the rule '{rule}' for '{stream}' of ", kind
        if plugin in self._lines:
            self._lines[plugin].extend(re.sub(_MARKED, "", text).splitlines())
        return plugin in self._lines

    def release(self, chain: Chain, *, has_rows: bool) -> PluginFailedError | None:
        """Let out what has waited, and give the chain's failure if that may quote a row."""
        private = set(self._failed_rules)
        for link in chain.links if has_rows else chain.links[:1]:
            if link.name in self._lines and (link.exit_code != 0 or link is chain.failed):
                private.add(link.name)
        for plugin, lines in self._lines.items():
            show = self._context.show_on_terminal if plugin in private else self._context.emit
            if lines:
                show(Output(plugin, "\n".join(lines)))
        for link, member in zip(chain.links, self._pipeline.members, strict=False):
            if link is chain.failed and link.name in private:
                return self._failure(link, member.plugin)
        return None

    def _withhold(self, plugin: str) -> None:
        self._lines.setdefault(plugin, deque(maxlen=_MOST_LINES))

    def _probed(self, command: Command) -> Command:
        found = python_script(command)
        if found is None:
            self._withhold(command.name)
            return command
        python, script = found
        probe = Path(rule_probe.__file__)
        return replace(command, argv=[*python, str(probe), str(script), *command.argv[1:]])

    def _failure(self, link: Link, plugin: Plugin) -> PluginFailedError:
        """A plugin's failure, with the rule and the type of error in place of its last lines."""
        error = ""
        for kind, message in re.findall(_ERROR, "\n".join(self._lines[link.name]))[-1:]:
            error = kind + message if kind in _OF_THE_CONFIG else kind
        rule, error = self._failed_rules.get(link.name, ("", error))
        maps = f"the mapping '{plugin.active_mapping}'" if plugin.active_mapping else "its maps"
        where = f", in {rule}{maps}" if rule or plugin.active_mapping else ""
        return PluginFailedError(
            f"'{link.name}' {link.ending}{where}{error and f' ({error})'}.",
            "What it printed may hold personal data, so it is not stored. To see it, run the pair "
            "in a terminal.",
            exit_code=link.failure().exit_code,
            code="mapper-failed",
        )
