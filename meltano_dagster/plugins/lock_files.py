"""The lock file that Meltano writes for a plugin's definition: its place and its content."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.files import write_atomically
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.plugin_reader import UNNAMED_VARIANTS, find_lock
from meltano_dagster.project.project import MeltanoProject, read_project_files

# Meltano writes these keys first and in this order, and leaves out the ones that are empty.
DEFINITION_KEYS = (
    *("plugin_type", "name", "namespace", "variant", "label", "docs", "repo", "pip_url"),
    *("python", "executable", "description", "logo_url", "capabilities"),
    *("settings_group_validation", "settings", "commands", "requires", "requires_meltano"),
    *("env", "supported_python_versions"),
)
_SETTING_KEYS = (
    *("name", "aliases", "env", "env_aliases", "kind", "value", "label", "documentation"),
    *("description", "tooltip", "options", "oauth", "placeholder", "env_specific", "hidden"),
    *("sensitive", "value_processor", "value_post_processor"),
)
_COMMAND_KEYS = ("args", "description", "executable", "container_spec")
_CONTAINER_KEYS = ("image", "command", "entrypoint", "ports", "volumes", "env")
_UNLOCKED_KEYS = {"annotations", "deprecated", "hidden", "is_default_variant", "original"}
# Kinds that have given way to a flag.
_FLAG_OF_KIND = {"hidden": "hidden", "oauth": "sensitive", "password": "sensitive"}
_UNSAFE_IN_NAME = re.compile(r"^[.-]|[/\\:\x00-\x1f\x7f]")


def is_safe_name(name: object) -> bool:
    """Whether a plugin or variant can have this name, which becomes part of paths."""
    return isinstance(name, str) and 0 < len(name) <= 120 and not _UNSAFE_IN_NAME.search(name)


def lock_path(project_root: Path, plugin_type: str, name: str, variant: str | None) -> Path:
    """Return `plugins/<type>/<name>--<variant>.lock`, which no name can lead out of."""
    _check_names(plugin_type, name, variant or name)
    stem = f"{name}--{variant}" if variant else name
    return project_root / "plugins" / plugin_type / f"{stem}.lock"


def package_lock_path(project_root: Path, plugin: Plugin) -> Path:
    """Where a plugin's packages are pinned. Plugins that share an environment share the file."""
    return project_root / "plugins" / plugin.type.value / f"{plugin.directory_name}.packages.txt"


def lock_text(content: Mapping[str, Any]) -> str:
    """Return the text of a lock file, byte for byte as Meltano formats it."""
    return json.dumps(content, indent=2, default=lambda date: date.isoformat()) + "\n"


def lock_content(plugin_type: str, definition: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the lock file holds for a definition from the Hub or from a file."""
    if not isinstance(definition, Mapping):
        raise _invalid("it is not a mapping")
    for key in ("name", "namespace"):
        if not definition.get(key) or not isinstance(definition[key], str):
            raise _invalid(f"it has no '{key}'")
    fields = {key: value for key, value in definition.items() if key not in _UNLOCKED_KEYS}
    if variants := _entries(fields.pop("variants", None), "variants"):
        # The form of Meltano 1 and 2, in which the first variant is the default.
        first = {key: value for key, value in variants[0].items() if key not in _UNLOCKED_KEYS}
        fields |= {**first, "name": fields["name"], "variant": first["name"]}
    _check_names(fields["name"], fields.get("variant") or fields["name"])
    fields |= {
        "plugin_type": plugin_type,
        "label": fields.get("label") or fields["name"],
        "settings": [_setting(entry) for entry in _entries(fields.get("settings"), "settings")],
        "commands": {
            name: _command(name, command)
            for name, command in _mapping(fields.get("commands"), "commands").items()
        },
        "requires": {
            kind: [_requirement(kind, entry) for entry in _entries(entries, "requires")]
            for kind, entries in _mapping(fields.get("requires"), "requires").items()
        },
    }
    extras = {key: value for key, value in fields.items() if key not in DEFINITION_KEYS}
    return _filled(fields, DEFINITION_KEYS) | extras


def _setting(setting: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in setting.items() if key != "custom"}
    if flag := _FLAG_OF_KIND.get(str(fields.get("kind"))):
        if fields.get(flag):
            fields["kind"] = "string"
        fields[flag] = True
    return _filled(fields, [*_SETTING_KEYS, *fields], may_be_empty={"value"})


def _command(name: str, command: Any) -> Any:
    fields = {"args": command} if isinstance(command, str) else _mapping(command, name)
    container = _filled(_mapping(fields.get("container_spec"), "container_spec"), _CONTAINER_KEYS)
    content = _filled({**fields, "container_spec": container}, _COMMAND_KEYS)
    return content["args"] if list(content) == ["args"] else content


def _requirement(plugin_type: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    _check_names(plugin_type, entry["name"], entry.get("variant") or entry["name"])
    return _filled(entry, ("name", "variant"))


def _filled(
    fields: Mapping[str, Any], keys: Collection[str], may_be_empty: Collection[str] = ()
) -> dict[str, Any]:
    given = {key: fields[key] for key in keys if fields.get(key) is not None}
    return {
        key: value for key, value in given.items() if value or value is False or key in may_be_empty
    }


def _entries(value: Any, key: str) -> list[Mapping[str, Any]]:
    def is_named(entry: Any) -> bool:
        return isinstance(entry, Mapping) and isinstance(entry.get("name"), str)

    entries = value or []
    if not (isinstance(entries, list) and all(map(is_named, entries))):
        raise _invalid(f"'{key}' is not a list of entries that each have a name")
    return entries


def _mapping(value: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(value or {}, Mapping):
        raise _invalid(f"'{key}' is not a mapping")
    return value or {}


def _check_names(*names: object) -> None:
    for name in names:
        if not is_safe_name(name):
            raise ConfigurationError(
                f"{name!r} cannot be the name of a plugin or a variant.",
                "Use letters, digits, hyphens and underscores.",
            )


def _invalid(cause: str) -> ConfigurationError:
    return ConfigurationError(f"The plugin's definition is not valid: {cause}.")


def declared_definitions(project: MeltanoProject) -> dict[Plugin, DefinitionName]:
    """The definition of each plugin that rests on a lock file, be that missing or damaged.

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
    sentences = {}
    for plugin, declared in declared_definitions(project).items():
        variant, path = plugin.definition.variant, find_lock(project.root, declared)
        if path and not plugin.problem and declared.variant != variant:
            sentences[plugin] = (
                f"The {plugin} names no variant, and uses '{variant}' "
                f"from {path.relative_to(project.root)}."
            )
    return sentences


def unlocked_namesakes(project: MeltanoProject, locking: Iterable[Plugin]) -> list[Plugin]:
    """The plugins to lock first: they name no variant, and would take that of these plugins."""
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
    if find_lock(root, unstated):
        return path
    others = declared_definitions(project).values() if implied else [asked]
    namesakes = [each for each in others if (each.type, each.name) == (asked.type, asked.name)]
    if any(each.variant in UNNAMED_VARIANTS and not find_lock(root, each) for each in namesakes):
        # Among several variants' locks, one that names none records which is meant.
        unnamed = lock_path(root, plugin_type, asked.name, None)
        write_atomically(unnamed, (implied or path).read_bytes())
    return path
