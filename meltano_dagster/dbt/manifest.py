"""What a manifest says of its nodes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

Node = Mapping[str, Any]

_SOURCE_OR_REF = re.compile(r"\b(?:source|ref)\('(.*?)'(?:, '(.*?)')?[,)]")


def is_built(node: Node) -> bool:
    """Whether it ends up as a table or view."""
    return (
        node["resource_type"] in ("model", "seed", "snapshot")
        and node["config"].get("materialized") != "ephemeral"
    )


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
