"""The order of a build, where one call of dbt would not keep it.

dbt does not know that a source's table is one of its own seeds or snapshots, and it gives a window
of time to every microbatch model in a call or to none.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

from meltano_dagster.dbt.manifest import is_microbatch, parents_of, runnable_nodes


@dataclass(frozen=True)
class BuildOrder:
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
            if apart and (node in apart or node in windowed) and level[node] % 2 != (node in apart):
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
