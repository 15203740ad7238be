"""A plugin with its settings resolved, and all that its process is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from meltano_dagster.project.keys import variable_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.settings.secrets import secrets_in
from meltano_dagster.settings.values import Settings


@dataclass(frozen=True, repr=False)
class ResolvedPlugin:
    """A plugin in one place: alone, or after the others of a pipeline."""

    plugin: Plugin
    settings: Settings
    variables: Mapping[str, str]
    """What its values can refer to."""
    declared_variables: Mapping[str, str]
    """Those from its own and the environment's `env`, which beat the ones made from settings."""
    mapping: Mapping[str, Any] = field(default_factory=dict)

    def config(self) -> dict[str, Any]:
        if not self.plugin.type.is_singer:
            return self.settings.flat()
        # A mapping reaches its mapper as written, with its nulls and its dotted stream names.
        return {**self.settings.config(), **self.mapping}

    def secrets(self) -> Iterator[str]:
        yield from self.settings.secrets()
        yield from secrets_in(self.declared_variables, whole=False)

    def process_variables(self) -> dict[str, str]:
        return {**self.variables, **self.settings.as_variables(), **self.declared_variables}

    def pipeline_variables(self) -> dict[str, str]:
        """What the plugins after it in a pipeline are told about it."""
        return {**identity_variables(self.plugin), **self.settings.as_variables()}


def identity_variables(plugin: Plugin) -> dict[str, str]:
    facts = {
        "name": plugin.name,
        "namespace": plugin.namespace,
        "variant": plugin.definition.variant or "default",
    }
    return {variable_name("meltano", plugin.type.singular, k): v for k, v in facts.items()}
