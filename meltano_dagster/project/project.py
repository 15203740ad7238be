"""A Meltano project, as meltano.yml and the files that it includes describe it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final, TypeVar

from meltano_dagster.errors import ConfigurationError, Location, Problem, suggest
from meltano_dagster.project import entries
from meltano_dagster.project.annotations import Annotations, read_annotations
from meltano_dagster.project.entries import Environment, Job, Schedule
from meltano_dagster.project.fields import Fields, guards_data
from meltano_dagster.project.keys import flatten, is_slip, split_name
from meltano_dagster.project.misspellings import misspelt_settings
from meltano_dagster.project.plugin import Plugin, PluginMapping, PluginType
from meltano_dagster.project.plugin_reader import PluginReader
from meltano_dagster.project.setting import PROJECT_SETTINGS
from meltano_dagster.project.yaml.read import YamlMap, read_yaml

PROJECT_FILE = "meltano.yml"


def read_project_files(root: Path) -> tuple[Fields, tuple[Path, ...], tuple[str, ...]]:
    """Return the merged document, the files that it came from, and the patterns that found them."""
    main = _read(root / PROJECT_FILE)
    paths = dict.fromkeys([root / PROJECT_FILE])
    patterns = main.texts("include_paths")
    for pattern in patterns:
        paths.update(dict.fromkeys(_matches(root, pattern, main.where("include_paths"))))
    document = YamlMap(Location(root / PROJECT_FILE))
    _merge(document, main)
    for path in list(paths)[1:]:
        _merge(document, _read(path))
    return Fields(document, "the project", document.location), tuple(paths), patterns


def _read(path: Path) -> Fields:
    return Fields(read_yaml(path), "the file", Location(path))


def _matches(root: Path, pattern: str, location: Location | None) -> list[Path]:
    try:
        matches = sorted(path for path in root.glob(pattern) if not path.is_dir())
    except (ValueError, IndexError, NotImplementedError):
        raise ConfigurationError(
            f"'{pattern}' is not a pattern that include_paths can take.",
            "Write it relative to the project, such as ./extract/**/*.yml.",
            location,
        ) from None
    for path in matches:
        if not path.resolve().is_relative_to(root):
            raise ConfigurationError(
                f"The included file {path} lies outside the project.",
                "Move it into the project.",
                location,
            )
    return matches


def _merge(into: YamlMap, fields: Fields) -> None:
    """Merge a file in: mappings merge, lists extend, and any other value replaces."""
    for key, value in fields.data.items():
        present = into.get(key)
        if isinstance(value, YamlMap):
            if not isinstance(present, YamlMap):
                into.put(key, YamlMap(value.location), fields.where(key))
            _merge(into[key], fields.section(key))
        elif isinstance(value, list) and isinstance(present, list):
            present.extend(value)
        elif value is not None or key not in into:
            into.put(key, list(value) if isinstance(value, list) else value, fields.where(key))


T = TypeVar("T")

_STRUCTURE_KEYS = ("plugins", "environments", "jobs", "schedules", "env", "annotations")
_OTHER_KEYS = ("include_paths", "version", "requires_meltano")


class MeltanoProject:
    """What meltano.yml, the files that it includes and the lock files say. It never changes.

    Reading one starts no process, uses no network and writes nothing.

    Example:
        >>> project = MeltanoProject("example")
        >>> [plugin.name for plugin in project.plugins_of("loaders")]
        ['target-duckdb']
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        path = Path(root).expanduser().resolve()
        self.root: Final = path.parent if path.name == PROJECT_FILE else path
        if not (self.root / PROJECT_FILE).is_file():
            raise ConfigurationError(
                f"There is no {PROJECT_FILE} in {self.root}.",
                "Give the folder of a Meltano project, or make one with `meltano-dagster init`.",
            )
        document, files, include_patterns = read_project_files(self.root)
        self._warnings: list[Problem] = []
        warn = self._warnings.append

        self.files: Final = files
        self.include_patterns: Final = include_patterns
        self.env: Final = document.variables()
        self.settings: Final = dict(flatten(document.without(_STRUCTURE_KEYS)))
        self.annotations: Final = read_annotations(document, "project", Annotations(), warn)
        self.plugins: Final = tuple(self._read_plugins(document.section("plugins")))
        self.environments: Final[Mapping[str, Environment]] = {
            name: entries.read_environment(entry, warn)
            for name, entry in self._by_name(document, "environments", "environment").items()
        }
        self.jobs: Final[Mapping[str, Job]] = {
            name: entries.read_job(entry, self.annotations, warn)
            for name, entry in self._by_name(document, "jobs", "job").items()
        }
        self.schedules: Final[Mapping[str, Schedule]] = {
            name: entries.read_schedule(entry, self.annotations, warn)
            for name, entry in self._by_name(document, "schedules", "schedule").items()
        }
        self.mappings: Final = tuple(
            PluginMapping(name, plugin) for plugin in self.plugins for name in plugin.mappings
        )
        self._plugins_by_name: dict[str, list[Plugin]] = {}
        for plugin in self.plugins:
            self._plugins_by_name.setdefault(plugin.name, []).append(plugin)
        self._warnings += self._unknown_keys(document)
        self._warnings += self._configured_but_undeclared()
        for plugin in self.plugins:
            own = [each.configuration(plugin) for each in self.environments.values()]
            self._warnings += misspelt_settings(plugin, [plugin.configuration, *own])
        self.warnings: Final = tuple(self._warnings)

    def __repr__(self) -> str:
        return f"MeltanoProject({str(self.root)!r})"

    def plugins_of(self, plugin_type: PluginType | str) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.type == plugin_type]

    def find_plugin(self, name: str, plugin_type: PluginType | None = None) -> Plugin | None:
        """Find a plugin by name. Of those that share one, a plugin that can be run comes first."""
        matches = [
            plugin
            for plugin in self._plugins_by_name.get(name, [])
            if plugin_type in (None, plugin.type)
        ]
        inert = (PluginType.FILES, PluginType.TRANSFORMS)
        return min(matches, key=lambda plugin: plugin.type in inert, default=None)

    def plugin(
        self, name: str, plugin_type: PluginType | None = None, location: Location | None = None
    ) -> Plugin:
        """Find a plugin, or raise an error at `location`, which is where it was named."""
        if plugin := self.find_plugin(name, plugin_type):
            return plugin
        known = [plugin.name for plugin in self.plugins if plugin_type in (None, plugin.type)]
        raise ConfigurationError(
            f"The project has no {plugin_type.singular if plugin_type else 'plugin'} '{name}'.",
            suggest(name, known) or "`meltano-dagster add` adds one.",
            location,
        )

    def environment(self, name: str) -> Environment:
        return _named(self.environments, "environment", name)

    def job(self, name: str, location: Location | None = None) -> Job:
        return _named(self.jobs, "job", name, location)

    def schedule(self, name: str) -> Schedule:
        return _named(self.schedules, "schedule", name)

    def _read_plugins(self, section: Fields) -> Iterator[Plugin]:
        self._warnings += section.unknown_keys([plugin_type.value for plugin_type in PluginType])
        for plugin_type in PluginType:
            by_name = self._by_name(section, plugin_type.value, plugin_type.singular)
            for name, entry in by_name.items():
                # The name becomes a folder under .meltano, which `remove` deletes.
                if "/" in name or name in (".", ".."):
                    raise entry.error("name", "a name rather than a path")
            yield from PluginReader(
                self.root, plugin_type, by_name, self.annotations, self._warnings.append
            ).plugins()

    def _by_name(self, section: Fields, key: str, what: str) -> dict[str, Fields]:
        """The entries by name. Of two the first wins, as in Meltano, unless both are included."""
        by_name: dict[str, Fields] = {}
        for entry in section.entries(key, what):
            first = by_name.setdefault(entry.required_text("name"), entry)
            if first is not entry:
                problem = entries.repeated(entry, first.location)
                if first.location and first.location.path != self.root / PROJECT_FILE:
                    raise ConfigurationError.of(problem)
                self._warnings.append(problem)
        return by_name

    def _unknown_keys(self, document: Fields) -> Iterator[Problem]:
        names = [setting.name for setting in PROJECT_SETTINGS]
        roots = {name.partition(".")[0] for name in names}
        yield from document.unknown_keys({*_STRUCTURE_KEYS, *_OTHER_KEYS, *names, *roots})
        # A slip inside `state_backend` would otherwise send state elsewhere without a word.
        inner = YamlMap()
        for name, written in self.settings.items():
            root = name.partition(".")[0]
            if root in roots and root in document and written.value not in (None, {}):
                inner.put(name, written.value, written.location)
        yield from Fields(inner, document.what, None).unknown_keys(names)

    def _configured_but_undeclared(self) -> Iterator[Problem]:
        for environment in self.environments.values():
            for (plugin_type, name), configuration in environment.plugins.items():
                if self.find_plugin(name, plugin_type):
                    continue
                known = [plugin.name for plugin in self.plugins_of(plugin_type)]
                problem = Problem(
                    f"The environment '{environment.name}' configures the "
                    f"{plugin_type.singular} '{name}', which the project does not have.",
                    suggest(name, known),
                    configuration.location,
                    code="project",
                )
                keys = dict.fromkeys(split_name(key)[0].lstrip("_") for key in configuration.values)
                # Whoever configures both side by side means two plugins.
                others = (each for each in known if (plugin_type, each) not in environment.plugins)
                if guards_data(keys) and any(is_slip(name, each) for each in others):
                    raise ConfigurationError.of(problem)
                yield problem


def find_root(start: Path, variables: Mapping[str, str]) -> Path:
    """The project that MELTANO_PROJECT_ROOT names, or else the one that `start` lies in."""
    if named := variables.get("MELTANO_PROJECT_ROOT"):
        return start / named
    for directory in (start, *start.parents):
        if (directory / PROJECT_FILE).is_file():
            return directory
    raise ConfigurationError(
        f"There is no {PROJECT_FILE} in {start} or a folder above it.",
        "Change to a Meltano project, or make one with `meltano-dagster init`.",
    )


def _named(known: Mapping[str, T], what: str, name: str, location: Location | None = None) -> T:
    if name not in known:
        raise ConfigurationError(
            f"The project has no {what} '{name}'.",
            suggest(name, known) or f"`meltano-dagster {what} add` adds one.",
            location,
        )
    return known[name]


def find_plugin_or_mapping(
    project: MeltanoProject, name: str, plugin_type: PluginType | None = None
) -> Plugin:
    """Find a plugin or, by a mapping's name, its mapper with that mapping's config."""
    is_mapping = plugin_type in (None, PluginType.MAPPERS) and any(
        mapping.name == name for mapping in project.mappings
    )
    if is_mapping and not project.find_plugin(name, plugin_type):
        return find_mapping(project, name).as_plugin()
    return project.plugin(name, plugin_type)


def find_mapping(
    project: MeltanoProject, name: str, location: Location | None = None
) -> PluginMapping:
    matches = [mapping for mapping in project.mappings if mapping.name == name]
    if len(matches) > 1:
        mappers = " and ".join(f"'{mapping.mapper.name}'" for mapping in matches)
        raise ConfigurationError(
            f"The mappers {mappers} each have a mapping '{name}'.", "Rename one.", location
        )
    if not matches:
        if problem := unreadable_mapper(project):
            raise ConfigurationError.of(problem)
        known = [mapping.name for mapping in project.mappings]
        raise ConfigurationError(
            f"The project has no mapping '{name}'.", suggest(name, known), location
        )
    return matches[0]


def unreadable_mapper(project: MeltanoProject) -> Problem | None:
    """The fault of a mapper that may have mappings which we do not see."""
    mappers = project.plugins_of(PluginType.MAPPERS)
    return next((each.problem for each in mappers if each.problem and not each.lacks_lock), None)
