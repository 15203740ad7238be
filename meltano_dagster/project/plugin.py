"""A plugin, with all that it takes from its lock file and its parents."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, Location, Problem, suggest
from meltano_dagster.project.annotations import Annotations
from meltano_dagster.project.keys import Written, flatten, is_within
from meltano_dagster.project.setting import Setting
from meltano_dagster.project.yaml.read import YamlMap


class PluginType(str, Enum):
    """A type of plugin, named as its key under `plugins`."""

    EXTRACTORS = "extractors"
    LOADERS = "loaders"
    TRANSFORMS = "transforms"
    ORCHESTRATORS = "orchestrators"
    TRANSFORMERS = "transformers"
    FILES = "files"
    UTILITIES = "utilities"
    MAPPERS = "mappers"

    @classmethod
    def named(cls, word: str) -> PluginType | None:
        """The type that a word names, in the singular or the plural."""
        return next((type_ for type_ in cls if word in (type_.value, type_.singular)), None)

    @property
    def singular(self) -> str:
        return "utility" if self is PluginType.UTILITIES else self.value[:-1]

    @property
    def noun(self) -> str:
        return "file bundle" if self is PluginType.FILES else self.singular

    @property
    def verb(self) -> str:
        """The word in generic variables, such as `MELTANO_LOAD_SCHEMA`."""
        irregular = {"transforms": "transform", "utilities": "utilize", "mappers": "map"}
        return irregular.get(self.value, self.value[:-3])

    @property
    def is_singer(self) -> bool:
        return self in (PluginType.EXTRACTORS, PluginType.LOADERS, PluginType.MAPPERS)


class PluginCommand(Struct, frozen=True):
    """A named way to run a plugin, as in `dbt:build`."""

    args: str
    executable: str | None = None
    description: str | None = None


class DefinitionName(Struct, frozen=True):
    """A definition as the Hub and the lock files name it."""

    type: PluginType
    name: str
    variant: str | None = None


class Configuration(Struct, frozen=True):
    """What one entry in meltano.yml sets for a plugin: settings, extras and variables."""

    values: Mapping[str, Written] = field(default_factory=dict)
    env: YamlMap = field(default_factory=YamlMap)
    location: Location | None = None


class Plugin(Struct, frozen=True, eq=False, dict=True):
    """An entry under `plugins`. One with a `problem` can be listed, but not run."""

    type: PluginType
    name: str
    namespace: str
    executable: str
    definition: DefinitionName
    directory_name: str
    location: Location | None = None
    parent: Plugin | None = None
    inherits: bool = False
    is_custom: bool = False
    pip_url: str | None = None
    python: str | None = None
    description: str | None = None
    capabilities: frozenset[str] = frozenset()
    settings: tuple[Setting, ...] = ()
    required_groups: tuple[tuple[str, ...], ...] = ()
    commands: Mapping[str, PluginCommand] = field(default_factory=dict)
    requires: tuple[DefinitionName, ...] = ()
    variable_prefixes: tuple[str, ...] = ()
    configuration: Configuration = field(default_factory=Configuration)
    mappings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    active_mapping: str | None = None
    annotations: Annotations = field(default_factory=Annotations)
    problem: Problem | None = None
    lacks_lock: bool = False

    def __str__(self) -> str:
        return f"{self.type.noun} '{self.name}'"

    def __repr__(self) -> str:
        return f"<{self}>"  # The generated one would print secrets written in meltano.yml.

    def lineage(self) -> Iterator[Plugin]:
        """This plugin, then its parent, and so on."""
        plugin: Plugin | None = self
        while plugin:
            yield plugin
            plugin = plugin.parent

    @cached_property
    def sensitive_names(self) -> tuple[str, ...]:
        return tuple(name for each in self.settings if each.sensitive for name in each.names)

    @property
    def is_editable(self) -> bool:
        """Whether its code is installed in place, and so may change while `pip_url` does not."""
        return any(word.startswith(("-e", "--editable")) for word in (self.pip_url or "").split())

    def is_sensitive(self, name: str) -> bool:
        """Whether a setting is declared as a secret, or is a key inside one that is."""
        return is_within(name, self.sensitive_names)

    def raise_if_broken(self) -> None:
        if self.problem:
            raise ConfigurationError.of(self.problem)

    def command(self, name: str) -> PluginCommand:
        self.raise_if_broken()
        if name not in self.commands:
            raise ConfigurationError(
                f"The {self} has no command '{name}'.",
                suggest(name, self.commands) or "Define it under the plugin's `commands`.",
                self.location,
            )
        return self.commands[name]


class PluginMapping(Struct, frozen=True):
    """A mapper with one of its named configs: what stands between an extractor and a loader."""

    name: str
    mapper: Plugin

    @property
    def config(self) -> Mapping[str, Any]:
        return self.mapper.mappings[self.name]

    def as_plugin(self) -> Plugin:
        """The mapper, with the mapping's config in place of its own."""
        own = self.mapper.configuration
        values = {
            **dict(flatten(self.config)),
            **{name: written for name, written in own.values.items() if name.startswith("_")},
            "_mapping_name": Written(self.name, own.location),
        }
        configuration = replace(own, values=values)
        return replace(self.mapper, configuration=configuration, active_mapping=self.name)
