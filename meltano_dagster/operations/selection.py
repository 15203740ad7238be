"""`select`: showing and editing which streams and properties an extractor sends."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.load.plan.discovery import require_selection
from meltano_dagster.operations.editing import edit_plugin
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import ready
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import metadata_by_path, selection_of

# Of a stream's mark and its property's, the earlier here stands for both.
_MARKS = ("excluded", "automatic", "unsupported", "selected")


class SelectedProperty(Struct, frozen=True, order=True):
    """A line of `select --list`: a property of a stream, and whether it is sent."""

    stream: str
    property: str
    selection: str


def listed(context: RunContext, extractor: Plugin, *, refresh: bool) -> Iterator[SelectedProperty]:
    selection = require_selection(context, ready(context, extractor), refresh=refresh)
    chosen = {stream.id for stream in selection.chosen}
    for stream in selection.catalog["streams"]:
        name, metadata = stream["tap_stream_id"], metadata_by_path(stream)
        own = selection_of(metadata.pop((), {})) if name in chosen else "excluded"
        for path, entry in metadata.items():
            if path:
                mark = min(own, selection_of(entry), key=_MARKS.index)
                yield SelectedProperty(name, ".".join(path), mark)


def add_pattern(workspace: Workspace, extractor: Plugin, pattern: str) -> None:
    """Add a pattern. A new list hides the inherited one, so it takes over its exclusions."""
    inherited = workspace.resolver.written(extractor).get("_select")
    with edit_plugin(workspace, extractor, in_environment=True) as entry:
        is_new = entry.get("select") is None and isinstance(inherited, list)
        exclusions = [each for each in inherited or () if str(each)[:1] == "!"] if is_new else []
        for each in (*exclusions, pattern):
            if each not in (entry.get("select") or []):
                entry.append(["select"], each)


def remove_pattern(workspace: Workspace, extractor: Plugin, pattern: str) -> None:
    with edit_plugin(workspace, extractor, in_environment=True) as entry:
        patterns = entry.get("select") or []
        if pattern not in patterns:
            raise ConfigurationError(
                f"The {extractor} has no pattern '{pattern}'.", suggest(pattern, map(str, patterns))
            )
        # An empty list stays, since it selects nothing, while no list selects everything.
        entry.document.remove([*entry.path, "select", patterns.index(pattern)])


def clear_patterns(workspace: Workspace, extractor: Plugin) -> None:
    with edit_plugin(workspace, extractor, in_environment=True) as entry:
        entry.remove(["select"])
