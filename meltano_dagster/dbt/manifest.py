"""A dbt manifest: what kind each of its nodes is, and which others it reads."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

Node = Mapping[str, Any]
K = TypeVar("K", bound=Hashable)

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


def is_rebuilt_whole(node: Node) -> bool:
    """Whether each build replaces all of it."""
    return node["config"].get("materialized") in ("table", "view", "seed")


def is_microbatch(node: Node) -> bool:
    config = node.get("config") or {}
    kind = config.get("materialized"), config.get("incremental_strategy")
    return kind == ("incremental", "microbatch")


def has_freshness(manifest: Mapping[str, Any], source: Node) -> bool:
    """Whether `dbt source freshness` looks at it. Before 1.7, that takes a `loaded_at_field`."""
    version = manifest["metadata"].get("dbt_version") or ""
    if re.match(r"1\.[0-6]\.", version) and not source.get("loaded_at_field"):
        return False
    limits = ((source.get("freshness") or {}).get(key) for key in ("warn_after", "error_after"))
    return any(limit and limit.get("count") is not None and limit.get("period") for limit in limits)


def runnable_nodes(manifest: Mapping[str, Any]) -> dict[str, Node]:
    """All that a command can build, test or check, by unique ID."""
    parts = ("nodes", "sources", "unit_tests", "functions")
    return {name: node for part in parts for name, node in (manifest.get(part) or {}).items()}


def parents_of(node: Node) -> list[str]:
    return list((node.get("depends_on") or {}).get("nodes", ()))


def read_by(nodes: Mapping[str, Node], unique_ids: Iterable[str]) -> dict[str, Node]:
    """The parents of some nodes, with those of any ephemeral model or function among them."""
    found: dict[str, Node] = {}
    pending = [parent for unique_id in unique_ids for parent in parents_of(nodes[unique_id])]
    for parent in pending:
        if parent in nodes and parent not in found:
            found[parent] = nodes[parent]
            if not is_built(nodes[parent]):
                pending += parents_of(nodes[parent])
    return found


def upstream_of(nodes: Mapping[str, Node], *unique_ids: str) -> list[str]:
    """The tables and views that some nodes read, even through ephemeral models and functions."""
    read = read_by(nodes, unique_ids)
    return [name for name, node in read.items() if name.startswith("source.") or is_built(node)]


def reachable(edges: Mapping[K, Iterable[K]], start: Iterable[K]) -> set[K]:
    """All that is one or more edges away from `start`, in any graph."""
    reached, pending = set[K](), list(start)
    while pending:
        new = set(edges.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached


def is_enabled_test(node: Node) -> bool:
    """Whether it is a test that runs. One that reads a disabled node stays in the manifest."""
    return node["resource_type"] == "test" and node["config"].get("enabled") is not False


def dagster_meta(node: Node) -> Mapping[str, Any]:
    # As dagster-dbt reads it: `config.meta` hides `meta`.
    dagster = ((node.get("config") or {}).get("meta") or node.get("meta") or {}).get("dagster")
    return dagster if isinstance(dagster, Mapping) else {}


def has_asset_key(node: Node) -> bool:
    return bool(dagster_meta(node).get("asset_key"))


def declared_on(test: Node) -> str | None:
    """The node that a generic test is written under. dbt names only models, and only from 1.5."""
    arguments = (test.get("test_metadata") or {}).get("kwargs", {})
    attached: str | None = test.get("attached_node")
    call = None if attached else _SOURCE_OR_REF.search(arguments.get("model", ""))
    if call is None:
        return attached
    name = ".".join(filter(None, call.groups()))
    parents: list[str] = test["depends_on"]["nodes"]
    return next((parent for parent in parents if parent.split(".", 2)[2] == name), None)
