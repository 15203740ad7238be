"""What a manifest says of its nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

Node = Mapping[str, Any]

_SOURCE_OR_REF = re.compile(r"\b(?:source|ref)\('(.*?)'(?:, '(.*?)')?[,)]")
# What dbt fills in from `env_var()`, and within that, what names or places an asset.
_RENDERED = frozenset(
    {"config", "unrendered_config", "meta", "source_meta", "description", "source_description"}
    | {"relation_name", "external", "kwargs", "env", "url"}
)
_NAMES = frozenset({"dagster", "schema", "group", "tags", "materialized", "model"})


def without_secrets(part: Any, mask: Callable[[str], str], *, is_rendered: bool = False) -> Any:
    """A manifest, or a part of one, masked but for its names."""
    if isinstance(part, dict):
        return {
            key: value
            if key in _NAMES
            else without_secrets(value, mask, is_rendered=is_rendered or key in _RENDERED)
            for key, value in part.items()
        }
    if isinstance(part, list):
        return [without_secrets(item, mask, is_rendered=is_rendered) for item in part]
    return mask(part) if is_rendered and isinstance(part, str) else part


def is_built(node: Node) -> bool:
    """Whether it ends up as a table or view."""
    return (
        node["resource_type"] in ("model", "seed", "snapshot")
        and node["config"].get("materialized") != "ephemeral"
    )


def is_enabled_test(node: Node) -> bool:
    """A test that reads a disabled node is disabled too, but stays among the enabled nodes."""
    return node["resource_type"] == "test" and node["config"].get("enabled") is not False


def has_asset_key(node: Node) -> bool:
    # As dagster-dbt reads it: `config.meta` hides `meta`.
    dagster = ((node.get("config") or {}).get("meta") or node.get("meta") or {}).get("dagster")
    return isinstance(dagster, Mapping) and bool(dagster.get("asset_key"))


def declared_on(test: Node) -> str | None:
    """The node that a generic test is written under. dbt names only models, and only from 1.5."""
    arguments = (test.get("test_metadata") or {}).get("kwargs", {})
    if test.get("attached_node") or not (call := _SOURCE_OR_REF.search(arguments.get("model", ""))):
        return test.get("attached_node")
    name = ".".join(filter(None, call.groups()))
    parents: list[str] = test["depends_on"]["nodes"]
    return next((parent for parent in parents if parent.split(".", 2)[2] == name), None)
