"""`lock`: saving the Hub's definitions in the project."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.plugins.lock_files import declared_definitions, unlocked_namesakes
from meltano_dagster.project.plugin import DefinitionName, Plugin
from meltano_dagster.project.plugin_reader import find_lock
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import hub_of, write_lock


def lock(
    context: RunContext, plugins: Sequence[Plugin], *, update: bool = False
) -> tuple[RunContext, list[str]]:
    """Return a context with the new lock files, and the names that the Hub does not know.

    If a request fails, no file is changed.
    """
    workspace = context.workspace
    project, hub = workspace.project, hub_of(workspace)
    declared = declared_definitions(project)
    contents: dict[DefinitionName, dict[str, Any]] = {}
    unknown = []
    plugins = [*unlocked_namesakes(project, plugins), *plugins]
    for plugin in dict.fromkeys(list(each.lineage())[-1] for each in plugins):
        definition = declared.get(plugin)
        if not definition or definition in contents:
            continue
        path = find_lock(project.root, definition)
        if path and not update:
            continue
        workspace.raise_if_readonly()
        context.cancellation.raise_if_requested()
        # An update keeps to the variant in use, whatever the Hub's default has become.
        in_name = path.stem.removeprefix(definition.name)[2:] if path else None
        variant = plugin.definition.variant or in_name or definition.variant
        try:
            contents[definition] = hub.definition(definition.type.value, definition.name, variant)
        except ConfigurationError as error:
            unknown.append(plugin.name)
            context.report(replace(error.problem, location=plugin.location))
    for definition, content in contents.items():
        write_lock(context, definition, content)
    return context.reloaded() if contents else context, unknown
