"""Misspelt settings: keys of a plugin's config that are one slip away from a declared setting.

An undeclared key is no fault in itself, since many definitions lack settings that their plugin
has. So a near miss is narrow: of the Hub's 8,595 settings, 7 would pass for one if undeclared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.project.keys import is_slip, split_name
from meltano_dagster.project.plugin import Configuration, Plugin, PluginType

# The Singer SDK gives these to every plugin of a type, and few definitions declare them.
_OF_THE_SDK = ("stream_maps", "stream_map_config", "flattening_enabled", "flattening_max_depth")
_BUILT_IN = {
    PluginType.EXTRACTORS: (*_OF_THE_SDK, "batch_config"),
    PluginType.LOADERS: (*_OF_THE_SDK, "default_target_schema", "load_method", "validate_records"),
    PluginType.MAPPERS: _OF_THE_SDK,
}


class SettingNames:
    """The names of a plugin's settings, and `others` that are taken to be right as well."""

    def __init__(self, plugin: Plugin, others: Iterable[str] = ()) -> None:
        declared = [name for each in plugin.settings if not each.is_extra for name in each.names]
        self._inside: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
        for name in (*declared, *_BUILT_IN.get(plugin.type, ()), *others):
            path = split_name(name)
            for depth, key in enumerate(path):
                self._inside[tuple(path[:depth])][key] = None
        self._nearest: dict[tuple[str, ...], str | None] = {}

    def near_miss(self, name: str) -> tuple[str, str] | None:
        """A dotted name as far as its first unknown key, and the name that was probably meant."""
        outer: tuple[str, ...] = ()
        for key in split_name(name):
            known, path = self._inside.get(outer, {}), (*outer, key)
            if key not in known:
                if known and path not in self._nearest:
                    self._nearest[path] = next((k for k in known if is_slip(key, k)), None)
                meant = self._nearest.get(path)
                return (".".join(path), ".".join([*outer, meant])) if meant else None
            outer = path
        return None


def misspelt_settings(plugin: Plugin, configurations: Iterable[Configuration]) -> Iterator[Problem]:
    """The near misses in what the project's files set for a plugin."""
    if plugin.problem:  # Its settings are not known.
        return
    names = SettingNames(plugin)
    for configuration in configurations:
        _refuse_misplaced_select(plugin, configuration)
        reported = set()
        for name, written in configuration.values.items():
            miss = None if name.startswith("_") else names.near_miss(name)
            # Whoever writes both side by side means two settings.
            if miss and miss not in reported and miss[1] not in configuration.values:
                reported.add(miss)
                yield Problem(
                    f"The {plugin} declares no setting '{miss[0]}'.",
                    f"Did you mean '{miss[1]}'? If not, declare it under the plugin's `settings`.",
                    written.location,
                    code="project",
                )


def _refuse_misplaced_select(plugin: Plugin, configuration: Configuration) -> None:
    written = configuration.values.get("select")
    if not (plugin.type is PluginType.EXTRACTORS and written and isinstance(written.value, list)):
        return
    items = map(str, written.value)
    has_patterns = any(item.startswith("!") or item.endswith(".*") for item in items)
    if has_patterns and all("select" not in each.names for each in plugin.settings):
        raise ConfigurationError(
            f"The `select` of the {plugin} stands inside its `config`, and leaves nothing out.",
            "Move it beside `config`. If it is a setting, declare it under `settings`.",
            written.location,
            code="misspelt-exclusion",
        )
