"""A dbt manifest's nodes, and the arguments that select some of them and no others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePosixPath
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


def upstream_of(nodes: Mapping[str, Node], unique_id: str) -> list[str]:
    """The tables and views that a node reads, even through ephemeral models and functions."""
    found, seen, pending = [], set(), parents_of(nodes[unique_id])
    for parent in pending:
        if parent in nodes and parent not in seen:
            seen.add(parent)
            if parent.startswith("source.") or is_built(nodes[parent]):
                found.append(parent)
            else:
                pending += parents_of(nodes[parent])
    return found


def is_enabled_test(node: Node) -> bool:
    """A test that reads a disabled node is disabled too, but stays among the enabled nodes."""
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
    if test.get("attached_node") or not (call := _SOURCE_OR_REF.search(arguments.get("model", ""))):
        return test.get("attached_node")
    name = ".".join(filter(None, call.groups()))
    parents: list[str] = test["depends_on"]["nodes"]
    return next((parent for parent in parents if parent.split(".", 2)[2] == name), None)


# With no selection at all, the project's default selector would choose.
EVERYTHING = ("--select", "fqn:*")


def selection_arguments(manifest: Mapping[str, Any], chosen: Collection[str]) -> list[str]:
    """Select nodes by unique ID, and no test but those among them."""
    nodes = runnable_nodes(manifest)

    def comes_along(node: Node) -> bool:
        is_test = is_enabled_test(node) or node["resource_type"] == "unit_test"
        parents = parents_of(node)
        return is_test and bool(parents) and all(parent in chosen for parent in parents)

    # dbt goes through every node for each selector, so name no more than it needs.
    implied = {unique_id for unique_id, node in nodes.items() if comes_along(node)}
    selectors = _Selectors(manifest)
    named = ({*chosen} - implied) | _functions_called(manifest, chosen)
    selected = set(map(selectors.of, named))
    # No selector parts tests that differ only in the punctuation of their arguments.
    excluded = set(map(selectors.of, implied - {*chosen})) - set(map(selectors.of, chosen))
    arguments = ["--indirect-selection", "cautious"]
    for flag, words in (("--select", selected), ("--exclude", excluded)):
        if words:
            arguments += [flag, *sorted(words)]
    return arguments


def source_arguments(manifest: Mapping[str, Any], chosen: Collection[str]) -> list[str]:
    """Select sources by unique ID."""
    return ["--select", *sorted(map(_Selectors(manifest).of, chosen))]


def _functions_called(manifest: Mapping[str, Any], chosen: Collection[str]) -> set[str]:
    """A function is no asset, so it is built with what calls it, even through ephemeral models."""
    nodes, functions = runnable_nodes(manifest), manifest.get("functions", {})
    seen, pending = set(chosen), list(chosen)
    while pending:
        for parent in parents_of(nodes[pending.pop()]):
            if parent in nodes and parent not in seen and not is_built(nodes[parent]):
                seen.add(parent)
                pending.append(parent)
    return seen.intersection(functions)


class _Selectors:
    """For each node, the words that select it and no other."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self._nodes, self._sources = runnable_nodes(manifest), manifest["sources"]
        # A dotted name selects all that start with it, with or without their package's name.
        named = (node for name, node in self._nodes.items() if name not in self._sources)
        names = [".".join(node["fqn"]).split(".") for node in named]
        self._matches = Counter(
            ".".join(name[start : end + 1])
            for name in names
            for start in (0, 1)
            for end in range(start, len(name))
        )

    def of(self, unique_id: str) -> str:
        if source := self._sources.get(unique_id):
            names = (source[part] for part in ("package_name", "source_name", "name"))
            return "source:" + ".".join(_literal(name).replace(".", "?") for name in names)
        node = self._nodes[unique_id]
        name = ".".join(node["fqn"])
        parts = [f"fqn:{_literal(name)}"]
        # dbt matches a versioned model by its name and version alone.
        if self._matches[name] > 1 or node.get("version") is not None:
            parts.append(f"package:{node['package_name']}")
        if self._matches[name] > 1:
            file = PurePosixPath(node["original_file_path"]).name
            if node["resource_type"] == "test":  # Tests of two models may have one name.
                parts += [f"{self._first(parent)}+1" for parent in node["depends_on"]["nodes"]]
            parts += [f"file:{_literal(file)}", f"resource_type:{node['resource_type']}"]
        return ",".join(parts)

    def _first(self, unique_id: str) -> str:
        return self.of(unique_id).partition(",")[0]


def _literal(name: str) -> str:
    """dbt has no way to quote what parts selectors or makes a pattern, but `?` matches it."""
    return re.sub(r"[\s,*\[\]+]", "?", name)
