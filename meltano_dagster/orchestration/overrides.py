"""The launchpad's overrides. Dagster stores run config, so a secret comes by a variable's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.keys import flatten
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import expand, without_references
from meltano_dagster.settings.secrets import looks_secret, secrets_in


def with_overrides(
    workspace: Workspace, env: Mapping[str, str], settings: Mapping[str, Mapping[str, Any]]
) -> Workspace:
    if not (env or settings):
        return workspace
    resolver, project = workspace.resolver, workspace.project
    outside = {**{k: v.value for k, v in resolver.inputs.dotenv.items()}, **workspace.inputs.shell}
    usable = [resolver.plugin(plugin).settings for plugin in project.plugins if not plugin.problem]
    secret_variables = {
        variable
        for each in [resolver.settings, *usable]
        for setting in each.definitions.values()
        if setting.sensitive
        for variable in each.read_names(setting)
    }

    def resolved(name: str, value: Any, *, is_sensitive: bool) -> Any:
        def unset(variable: str) -> None:
            raise ConfigurationError(
                f"The override of {name} refers to ${variable}, which is not set."
            )

        whole = is_sensitive or (isinstance(value, str) and looks_secret(name))
        if any(without_references(text) for text in secrets_in(value, whole=whole)):
            raise ConfigurationError(
                f"The override of {name} holds a secret, and Dagster stores run config.",
                "Give the name of a variable instead, as $NAME. Then change that secret, and "
                "delete this run.",
            )
        return expand(value, outside, unset)

    forced = {k: resolved(k, v, is_sensitive=k in secret_variables) for k, v in env.items()}
    result = replace(workspace, inputs=replace(workspace.inputs, forced_env=forced))
    for plugin_name, values in settings.items():
        plugin = project.plugin(plugin_name)
        secret = tuple(f"{name}." for s in plugin.settings if s.sensitive for name in s.names)
        result = result.with_settings(
            plugin_name,
            {
                name: resolved(name, written.value, is_sensitive=f"{name}.".startswith(secret))
                for name, written in flatten(values)
            },
        )
    return result
