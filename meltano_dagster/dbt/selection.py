"""The arguments that make dbt build some nodes and no others."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any


def selection_arguments(
    manifest: Mapping[str, Any], chosen: Collection[str], optional_tests: Collection[str]
) -> list[str]:
    """Select nodes by unique ID. Of `optional_tests`, those that are not chosen do not run.

    Other tests, such as unit tests, run when all that they read is chosen.
    """
    nodes = manifest["nodes"]
    folders = {tuple(n["fqn"][:end]) for n in nodes.values() for end in range(len(n["fqn"]))}
    left_out = [
        test
        for test in optional_tests
        if test not in chosen and any(p in chosen for p in nodes[test]["depends_on"]["nodes"])
    ]
    arguments = ["--indirect-selection", "cautious"]
    for flag, ids in (("--select", chosen), ("--exclude", left_out)):
        if ids:
            arguments += [flag, *(_selector(nodes[each], folders) for each in sorted(ids))]
    return arguments


def _selector(node: Mapping[str, Any], folders: Collection[tuple[str, ...]]) -> str:
    parts = [f"fqn:{'.'.join(node['fqn'])}", f"resource_type:{node['resource_type']}"]
    if tuple(node["fqn"]) in folders:  # It would take in all of the folder that has its name.
        parts.append(f"file:{PurePosixPath(node['original_file_path']).name}")
    # A space or a comma would start another selector; `?` matches either.
    return ",".join(re.sub(r"[\s,]", "?", part) for part in parts)
