"""The arguments that make dbt build some nodes and no others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

# With no selection at all, the project's default selector would choose.
EVERYTHING = ("--select", "fqn:*")


def selection_arguments(
    manifest: Mapping[str, Any], chosen: Collection[str], optional_tests: Collection[str]
) -> list[str]:
    """Select nodes by unique ID. Of `optional_tests`, those that are not chosen do not run.

    Other tests, such as unit tests, run when all that they read is chosen.
    """
    nodes = manifest["nodes"]

    def comes_along(test: str) -> bool:
        return all(parent in chosen for parent in nodes[test]["depends_on"]["nodes"])

    # dbt goes through every node for each selector, so name no more than it needs.
    implied = {test for test in optional_tests if comes_along(test)}
    selectors = _Selectors(manifest)
    arguments = ["--indirect-selection", "cautious"]
    for flag, ids in (("--select", {*chosen} - implied), ("--exclude", implied - {*chosen})):
        if ids:
            arguments += [flag, *map(selectors.of, sorted(ids))]
    return arguments


class _Selectors:
    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self._nodes, self._sources = manifest["nodes"], manifest["sources"]
        # A dotted name selects all that start with it, with or without their package's name.
        names = [".".join(node["fqn"]).split(".") for node in self._nodes.values()]
        self._matches = Counter(
            ".".join(name[start : end + 1])
            for name in names
            for start in (0, 1)
            for end in range(start, len(name))
        )

    def of(self, unique_id: str) -> str:
        if source := self._sources.get(unique_id):
            name = ".".join(source[part] for part in ("package_name", "source_name", "name"))
            return f"source:{_literal(name)}"
        node = self._nodes[unique_id]
        name = ".".join(node["fqn"])
        parts = [f"fqn:{_literal(name)}"]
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
