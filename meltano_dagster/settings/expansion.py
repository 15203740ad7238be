"""References to variables, `$NAME` and `${name}`, inside values."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from meltano_dagster.errors import ConfigurationError

MAX_CHARACTERS = 16 * 2**20

_REFERENCE = re.compile(r"(\\?)\$(?:\{(\w+)\}|([A-Z][A-Z0-9_]*))")


def expand(value: Any, variables: Mapping[str, str], on_unset: Callable[[str], None]) -> Any:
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
