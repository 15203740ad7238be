"""The launchpad's overrides. Dagster stores run config, so a secret comes by a variable's name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.masking.secrets import looks_secret, secrets_in
from meltano_dagster.project.keys import flatten, values_of
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import expand, references, without_references
from meltano_dagster.settings.resolver import Resolver

_SWITCHES = ("true", "false", "0", "1")  # As in USE_PASSWORD=true.


def with_overrides(
    workspace: Workspace, env: Mapping[str, str], settings: Mapping[str, Mapping[str, Any]]
) -> Workspace:
    if not (env or settings):
        return workspace
    if "MELTANO_ENVIRONMENT" in env:  # Plugins would see one environment, and state another.
        raise ConfigurationError(
            "The launchpad's `env` cannot set MELTANO_ENVIRONMENT.", "Give it as `environment`."
        )
    resolver, project = workspace.resolver, workspace.project
    outside = {**values_of(resolver.inputs.dotenv), **workspace.inputs.shell}
    secret_variables = set(_secret_variables(resolver))

    def resolved(name: str, value: Any, *, is_sensitive: bool) -> Any:
        def unset(variable: str) -> None:
            raise ConfigurationError(
                f"The override of {name} refers to ${variable}, which is not set."
            )

        is_text = isinstance(value, str) and value.lower() not in _SWITCHES
        whole = is_sensitive or (is_text and looks_secret(name))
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
        result = result.with_settings(
            plugin_name,
            {
                name: resolved(name, written.value, is_sensitive=plugin.is_sensitive(name))
                for name, written in flatten(values)
            },
        )
    return result


def _secret_variables(resolver: Resolver) -> Iterator[str]:
    """Those that a sensitive setting is read from, or that one is set to, as in `key: $NAME`."""
    for plugin in [None, *resolver.project.plugins]:
        with suppress(ConfigurationError):  # It stops that plugin, and must not stop another.
            settings = resolver.plugin(plugin).settings if plugin else resolver.settings
            for setting in settings.definitions.values():
                if not setting.sensitive:
                    continue
                yield from settings.read_names(setting)
                for found in settings.candidates(setting):
                    for text in secrets_in(found.value, whole=True):
                        yield from () if without_references(text) else references(text)
