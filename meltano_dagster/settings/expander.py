"""Expanding what a project's files say, with a warning or an error for each unset variable."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.project.keys import Written, values_of
from meltano_dagster.project.yaml_read import YamlMap
from meltano_dagster.settings.expansion import expand, without_references
from meltano_dagster.settings.secrets import secrets_in

# These are unset outside a pipeline by design, so a reference to one is no slip.
_PIPELINE_PREFIXES = ("MELTANO_EXTRACT", "MELTANO_LOAD", "MELTANO_TRANSFORM", "MELTANO_MAP")


@dataclass(frozen=True)
class Subject:
    """What holds a value. `label` completes "The ... refers to", and `name` may tell a secret."""

    label: str
    location: Location | None
    name: str = ""
    is_sensitive: bool = False
    is_default: bool = False


@dataclass(frozen=True)
class Expander:
    warnings: dict[Problem, None]
    is_strict: bool = False

    def expand(self, value: Any, variables: Mapping[str, str], subject: Subject) -> Any:
        secrets = list(secrets_in({subject.name: value}, whole=subject.is_sensitive))
        return expand(value, variables, lambda name: self._unset(name, subject, secrets))

    def expand_env(self, env: YamlMap, below: Mapping[str, Written]) -> dict[str, Written]:
        """One level of `env`, which sees the levels below it, but not itself."""
        visible = values_of(below) if env else {}
        expanded = {}
        for name, value in env.items():
            subject = Subject(f"variable {name}", env.where(name), name)
            expanded[name] = Written(self.expand(value, visible, subject), subject.location)
        return expanded

    def _unset(self, variable: str, subject: Subject, secrets: list[str]) -> None:
        # A dollar sign in a password reads as a variable, whose name is then part of the secret.
        is_secret = any(f"${variable}" in text and without_references(text) for text in secrets)
        named = "a variable" if is_secret else f"${variable}"
        problem = Problem(
            f"The {subject.label} refers to {named}, which is not set.",
            "Set it in the shell or in .env. To keep a dollar sign, write \\$.",
            subject.location,
        )
        if self.is_strict:
            raise ConfigurationError.of(problem)
        if not (subject.is_default or variable.startswith(_PIPELINE_PREFIXES)):
            self.warnings[problem] = None
