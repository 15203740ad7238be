"""The plan of a build: the calls of dbt that it takes, and the arguments that select their nodes.

One call is not always enough. dbt does not know that a source's table is one of its own seeds or
snapshots, and it gives a window of time to every microbatch model in a call or to none.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Set
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from meltano_dagster.dbt.manifest import (
    Node,
    is_enabled_test,
    is_microbatch,
    parents_of,
    read_by,
    runnable_nodes,
)

# With no selection at all, the project's default selector would choose.
EVERYTHING = ("--select", "fqn:*")


class BuildOrder(Struct, frozen=True, dict=True):
    """A manifest's nodes, with the edges that dbt knows and those that it does not."""

    manifest: Mapping[str, Any]
    built_by: Mapping[str, str]
    """By a source's unique ID: the node whose table it reads."""

    def passes(self, chosen: Set[str], windowed: Collection[str] = ()) -> list[set[str]]:
        """Split the chosen nodes into calls of dbt. Of `windowed`, each is to get a window."""
        nodes = runnable_nodes(self.manifest)
        apart = {n for n in chosen if windowed and n not in windowed and is_microbatch(nodes[n])}
        level: dict[str, int] = {}
        for node in self._in_order:
            level[node] = max((level[parent] for parent in self._parents[node]), default=0)
            level[node] += self.built_by.get(node) in chosen
            # Calls with an even number have the window, and those with an odd one have none.
            is_apart, is_odd = node in apart, level[node] % 2 == 1
            if apart and (is_apart or node in windowed) and is_odd != is_apart:
                level[node] += 1
        numbers = sorted({level[node] for node in chosen})
        return [{node for node in chosen if level[node] == number} for number in numbers]

    def stopped_by(self, failed: Collection[str]) -> set[str]:
        """The nodes that must not run after these have failed. A test stops what it tests."""
        stopped = set(failed)
        for test in failed:
            if test.startswith(("test.", "unit_test.")):
                stopped.update(self._parents.get(test, ()))
        for node in self._in_order:
            if not stopped.isdisjoint(self._parents[node]):
                stopped.add(node)
        return stopped

    @cached_property
    def _parents(self) -> dict[str, list[str]]:
        nodes = runnable_nodes(self.manifest)
        parents = {
            name: [p for p in parents_of(node) if p in nodes] for name, node in nodes.items()
        }
        return parents | {source: [node] for source, node in self.built_by.items()}

    @cached_property
    def _in_order(self) -> list[str]:
        return list(TopologicalSorter(self._parents).static_order())


def selection_arguments(manifest: Mapping[str, Any], chosen: Collection[str]) -> list[str]:
    """The arguments that select these nodes, and no test but those among them."""
    nodes = runnable_nodes(manifest)

    def comes_along(node: Node) -> bool:
        is_test = is_enabled_test(node) or node["resource_type"] == "unit_test"
        parents = parents_of(node)
        return is_test and bool(parents) and all(parent in chosen for parent in parents)

    # dbt goes through every node for each selector, so name no more than it needs.
    implied = {unique_id for unique_id, node in nodes.items() if comes_along(node)}
    selectors = _Selectors(manifest)
    # A function is no asset, so it is built with what calls it.
    functions = read_by(nodes, chosen).keys() & (manifest.get("functions") or {})
    named = ({*chosen} - implied) | functions
    selected = set(map(selectors.of, named))
    # No selector parts tests that differ only in the punctuation of their arguments.
    excluded = set(map(selectors.of, implied - {*chosen})) - set(map(selectors.of, chosen))
    arguments = ["--indirect-selection", "cautious"]
    for flag, words in (("--select", selected), ("--exclude", excluded)):
        if words:
            arguments += [flag, *sorted(words)]
    return arguments


def source_arguments(manifest: Mapping[str, Any], chosen: Collection[str]) -> list[str]:
    """The arguments that select these sources."""
    return ["--select", *sorted(map(_Selectors(manifest).of, chosen))]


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
    """A name as a selector. dbt cannot quote its special characters, but `?` matches them."""
    return re.sub(r"[\s,*\[\]+]", "?", name)
