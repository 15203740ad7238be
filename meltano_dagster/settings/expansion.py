"""References to variables, `$NAME` and `${name}`, inside values."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.masking.secrets import secrets_in
from meltano_dagster.project.keys import Written, values_of
from meltano_dagster.project.yaml.read import YamlMap

MAX_CHARACTERS = 16 * 2**20

_REFERENCE = re.compile(r"(\\?)\$(?:\{(\w+)\}|([A-Z][A-Z0-9_]*))")


def expand(
    value: Any, variables: Mapping[str, str], on_unset: Callable[[str], None] = lambda _: None
) -> Any:
    """Expand the text at any depth of a value, once: what a variable holds is never expanded.

    An unset variable gives nothing, after `on_unset` has been called with its name.
    """
    size = 0

    def replacement(match: re.Match[str]) -> str:
        nonlocal size
        if match[1]:
            return match[0][1:]
        name = match[2] or match[3]
        if name not in variables:
            on_unset(name)
        text = variables.get(name, "")
        size += len(text)
        if size > MAX_CHARACTERS:
            raise ConfigurationError(
                f"References to ${name} expand past the limit of {MAX_CHARACTERS:,} characters."
            )
        return text

    def walk(node: Any) -> Any:
        if isinstance(node, str):
            return _REFERENCE.sub(replacement, node)
        if isinstance(node, Mapping):
            return {key: walk(item) for key, item in node.items()}
        return [walk(item) for item in node] if isinstance(node, list) else node

    return walk(value)


def references(value: Any) -> list[str]:
    """The variables that a value refers to, at any depth."""
    names: list[str] = []
    expand(value, {}, names.append)
    return names


def without_references(text: str) -> str:
    """What is left of a text once its references are taken out."""
    return _REFERENCE.sub(lambda match: match[0] if match[1] else "", text)


# These are unset outside a pipeline by design, so a reference to one is no slip.
_PIPELINE_PREFIXES = ("MELTANO_EXTRACT", "MELTANO_LOAD", "MELTANO_TRANSFORM", "MELTANO_MAP")


class Subject(Struct, frozen=True):
    """The setting or variable whose value is being expanded, as a warning describes it.

    `label` completes "The ... refers to", and `name` may show that the value is a secret.
    """

    label: str
    location: Location | None
    name: str = ""
    is_sensitive: bool = False
    is_default: bool = False


class Expander(Struct, frozen=True):
    """An expander of references, which warns of an unset variable or, if strict, refuses it."""

    warnings: dict[Problem, None]
    is_strict: bool = False

    def expand(self, value: Any, variables: Mapping[str, str], subject: Subject) -> Any:
        secrets = list(secrets_in({subject.name: value}, whole=subject.is_sensitive))
        return expand(value, variables, lambda name: self._unset(name, subject, secrets))

    def expand_env(self, env: YamlMap, below: Mapping[str, Written]) -> dict[str, Written]:
        """Expand one level of `env`, which sees the levels below it, but not itself."""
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
            code="unset-variable",
        )
        if self.is_strict:
            raise ConfigurationError.of(problem)
        if not (subject.is_default or variable.startswith(_PIPELINE_PREFIXES)):
            self.warnings[problem] = None
