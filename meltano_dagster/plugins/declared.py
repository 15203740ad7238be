"""The definitions that meltano.yml asks for, as it words them, and saving their lock files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from meltano_dagster.files import write_atomically
from meltano_dagster.plugins.lock_files import lock_path, lock_text
from meltano_dagster.project.includes import read_project_files
from meltano_dagster.project.lock_paths import UNNAMED_VARIANTS, find_lock
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject


def declared_definitions(project: MeltanoProject) -> dict[Plugin, DefinitionName]:
    """For each plugin that rests directly on a lock file, be that missing or damaged.

    Unlike `Plugin.definition`, these have a variant only where the entry states one.
    """
    section = read_project_files(project.root)[0].section("plugins")
    declared: dict[Plugin, DefinitionName] = {}
    for plugin_type in PluginType:
        for entry in section.entries(plugin_type.value, plugin_type.singular):
            plugin = project.find_plugin(entry.required_text("name"), plugin_type)
            if plugin is None or plugin.parent or plugin.is_custom:
                continue
            source = str(entry.data.get("inherit_from") or plugin.name)
            variant = str(entry.data["variant"]) if "variant" in entry else None
            # A plugin that could not be read has lost its parent and its namespace.
            if source == plugin.name:
                stands_alone = "namespace" not in entry
            else:
                stands_alone = bool(variant) or not project.find_plugin(source, plugin_type)
            if stands_alone:
                declared.setdefault(plugin, DefinitionName(plugin_type, source, variant))
    return declared


def implied_variants(project: MeltanoProject) -> dict[Plugin, str]:
    """For each plugin that leaves its variant to a lock file, a sentence that says which it is."""
    return {
        plugin: f"The {plugin} names no variant, and uses '{plugin.definition.variant}' "
        f"from {path.relative_to(project.root)}."
        for plugin, declared in declared_definitions(project).items()
        if not plugin.problem
        and declared.variant != plugin.definition.variant
        and (path := find_lock(project.root, declared))
    }


def unlocked_namesakes(project: MeltanoProject, locking: Iterable[Plugin]) -> list[Plugin]:
    """Plugins to lock first: they name no variant, and would take these plugins' for their own."""
    unstated = {DefinitionName(plugin.type, plugin.definition.name) for plugin in locking}
    return [p for p in project.plugins if p.lacks_lock and p.definition in unstated]


def save_lock(project: MeltanoProject, asked: DefinitionName, content: Mapping[str, Any]) -> Path:
    """Write the lock file that `asked` then finds. No other plugin's variant changes by it."""
    root, plugin_type, variant = project.root, asked.type.value, content.get("variant")
    unstated = DefinitionName(asked.type, asked.name)
    implied = find_lock(root, unstated)
    path = lock_path(root, plugin_type, asked.name, variant)
    if asked.variant != variant and implied:
        path = implied
    if asked.variant == variant or implied or not path.exists():
        write_atomically(path, lock_text(content))
    if not find_lock(root, unstated) and any(
        other.type is asked.type and other.name == asked.name and not find_lock(root, other)
        for other in ([*declared_definitions(project).values()] if implied else [asked])
        if other.variant in UNNAMED_VARIANTS
    ):
        # Among several variants' locks, one that names none records which is meant.
        unnamed = lock_path(root, plugin_type, asked.name, None)
        write_atomically(unnamed, (implied or path).read_bytes())
    return path
