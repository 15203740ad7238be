"""Fetching a plugin's definition from the Hub into a lock file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from meltano_dagster.errors import ConfigurationError, InstallError
from meltano_dagster.plugins.declared import save_lock, unlocked_namesakes
from meltano_dagster.project.lock_paths import find_lock
from meltano_dagster.project.plugin import DefinitionName, Plugin
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.workspace import Workspace

if TYPE_CHECKING:
    from meltano_dagster.plugins.hub import Hub


def hub_of(workspace: Workspace) -> Hub:
    from meltano_dagster.plugins.hub import Hub  # Slow to import.

    settings = workspace.resolver.settings
    return Hub(
        settings["hub_url"], auth=settings["hub_url_auth"], api_root=settings["hub_api_root"]
    )


def lock_missing(runner: Runner, plugins: Iterable[Plugin]) -> bool:
    """Fetch the lock files that these plugins lack, and tell whether the project was reloaded."""
    unlocked = [plugin for plugin in plugins if plugin.lacks_lock]
    namesakes = unlocked_namesakes(runner.workspace.project, unlocked)
    missing = {plugin.definition: plugin for plugin in (*namesakes, *unlocked)}
    for definition, plugin in missing.items():
        try:
            runner.workspace.raise_if_readonly()
            hub = hub_of(runner.workspace)
            content = hub.definition(definition.type.value, definition.name, definition.variant)
            write_lock(runner, definition, content)
        except (InstallError, ConfigurationError) as error:
            cause = plugin.problem.message if plugin.problem else ""
            raise type(error)(
                f"{cause} It could not be fetched: {error.problem.message}",
                error.problem.hint,
                plugin.location,
            ) from None
    if missing:
        runner.reload()
    return bool(missing)


def write_lock(runner: Runner, definition: DefinitionName, content: Mapping[str, Any]) -> None:
    project = runner.workspace.project
    is_default = definition.variant != content["variant"] and not find_lock(
        project.root, definition
    )
    path = save_lock(project, definition, content)
    default = ", the Hub's default," if is_default else ""
    runner.inform(
        f"Locked the variant '{content['variant']}'{default} of '{definition.name}' "
        f"in {path.relative_to(project.root)}."
    )
