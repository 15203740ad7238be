"""Where a setting stands in an entry of meltano.yml: under nested keys, dotted ones or a mix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from meltano_dagster.project.keys import is_within, split_name
from meltano_dagster.project.plugin_reader import PLUGIN_KEYS

KeyPath = tuple[str, ...]


def new_path(name: str, *, of_plugin: bool) -> KeyPath:
    path = tuple(split_name(name))
    if not of_plugin:
        return path
    if name.startswith("_") and path[0][1:] not in PLUGIN_KEYS:
        return (path[0][1:], *path[1:])
    return ("config", *path)


def written_paths(
    entry: Mapping[str, Any], names: Sequence[str], *, of_plugin: bool
) -> dict[KeyPath, str]:
    """The dotted name at each path where one of these settings, or a key inside one, stands."""

    def walk(node: Any, path: KeyPath, name: str) -> Iterator[tuple[KeyPath, str]]:
        if is_within(name, names):
            yield path, name
        elif isinstance(node, Mapping):
            for key, child in node.items():
                yield from walk(child, (*path, key), f"{name}.{key}")

    found: dict[KeyPath, str] = {}
    for key, value in entry.items():
        if not of_plugin:
            found.update(walk(value, (key,), key))
        elif key not in PLUGIN_KEYS:
            found.update(walk(value, (key,), f"_{key}"))
    for key, value in (entry.get("config") or {}).items() if of_plugin else ():
        found.update(walk(value, ("config", key), key))
    return found
