"""Finding an entry in the file that owns it, in order to edit it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.project import PROJECT_FILE
from meltano_dagster.project.yaml.edit import YamlDocument, edit_yaml
from meltano_dagster.runtime.workspace import Workspace

KeyPath = tuple[str | int, ...]


class Entry(Struct, frozen=True):
    """A mapping in a document that is being edited. Paths are relative to it."""

    document: YamlDocument
    path: KeyPath = ()

    def get(self, *path: str | int) -> Any:
        node: Any = self.document.data
        for key in (*self.path, *path):
            has_key = key in node if isinstance(node, Mapping) else isinstance(node, list)
            node = node[key] if has_key else None
        return node

    def set(self, path: Sequence[str | int], value: Any) -> None:
        self.document.set([*self.path, *path], value)

    def append(self, path: Sequence[str | int], value: Any) -> None:
        self.document.append([*self.path, *path], value)

    def remove(self, path: Sequence[str | int] = ()) -> None:
        """Remove a key, or the entry itself, and then what that leaves empty above it."""
        whole = [*self.path, *path]
        self.document.remove(whole)
        root = Entry(self.document)
        while len(whole := whole[:-1]) > 0 and root.get(*whole) in ({}, []):
            self.document.remove(whole)

    def find(self, path: Sequence[str], name: str) -> Entry | None:
        """The item with this name in the list at `path`."""
        for index, item in enumerate(self.get(*path) or []):
            if isinstance(item, Mapping) and str(item.get("name")) == name:
                return Entry(self.document, (*self.path, *path, index))
        return None

    def require(self, path: Sequence[str], name: str) -> Entry:
        if entry := self.find(path, name):
            return entry
        raise ConfigurationError(f"'{name}' was removed from the file meanwhile.", "Try again.")


@contextmanager
def edit_file(workspace: Workspace, location: Location | None = None) -> Iterator[Entry]:
    """The top of the file that holds `location`, or of meltano.yml. It is saved on a clean exit."""
    workspace.raise_if_readonly()
    with edit_yaml(
        location.path if location else workspace.project.root / PROJECT_FILE
    ) as document:
        yield Entry(document)


@contextmanager
def edit_plugin(workspace: Workspace, plugin: Plugin, *, in_environment: bool) -> Iterator[Entry]:
    """A plugin's own entry, or its entry in the active environment, which is made if need be."""
    environment = workspace.resolver.environment
    if not (in_environment and environment):
        with edit_file(workspace, plugin.location) as file:
            yield file.require(["plugins", plugin.type.value], plugin.name)
        return
    with edit_file(workspace, environment.location) as file:
        owner = file.require(["environments"], environment.name)
        path = ["config", "plugins", plugin.type.value]
        if not owner.find(path, plugin.name):
            owner.append(path, {"name": plugin.name})
        entry = owner.require(path, plugin.name)
        yield entry
        if list(entry.get()) == ["name"]:
            entry.remove()
