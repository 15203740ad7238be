"""From the words after `run`, or in a job, to pairs and commands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meltano_dagster.errors import ConfigurationError, Location, suggest
from meltano_dagster.project.plugin import Plugin, PluginMapping, PluginType
from meltano_dagster.project.project import MeltanoProject


@dataclass(frozen=True)
class Pair:
    extractor: Plugin
    loader: Plugin
    mappings: tuple[PluginMapping, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.extractor.name, *(m.name for m in self.mappings), self.loader.name])

    @property
    def plugins(self) -> list[Plugin]:
        return [self.extractor, *(mapping.mapper for mapping in self.mappings), self.loader]

    def within(self, project: MeltanoProject) -> Pair:
        """The same pair in a project that has been read again."""
        return Pair(
            project.plugin(self.extractor.name, PluginType.EXTRACTORS),
            project.plugin(self.loader.name, PluginType.LOADERS),
            tuple(find_mapping(project, mapping.name) for mapping in self.mappings),
        )

    def state_id(self, environment: str | None, suffix: str | None) -> str:
        parts = [environment, f"{self.extractor.name}-to-{self.loader.name}", suffix]
        for part in parts:
            if part and ":" in part:
                raise ConfigurationError(
                    f"'{part}' cannot be part of a state ID, whose parts a colon separates."
                )
        return ":".join(filter(None, parts))


@dataclass(frozen=True)
class CommandBlock:
    """One of a plugin's commands or, with none, the plugin's executable alone."""

    plugin: Plugin
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.plugin.name}:{self.command}" if self.command else self.plugin.name

    @property
    def plugins(self) -> list[Plugin]:
        return [self.plugin]


Block = Pair | CommandBlock
_Word = tuple[str, Location | None]


def parse_blocks(project: MeltanoProject, words: Sequence[str]) -> list[Block]:
    blocks = []
    for block in scan_blocks(project, words):
        if isinstance(block, ConfigurationError):
            raise block
        blocks.append(block)
    return blocks


def scan_blocks(
    project: MeltanoProject, words: Sequence[str]
) -> Iterator[Block | ConfigurationError]:
    """Yield each block, and in place of a faulty one its error. A job stands for its tasks."""
    scanner = _Scanner(project)
    for word in words:
        if word not in project.jobs:
            yield from scanner.take((word, None))
        elif project.find_plugin(word):
            yield ConfigurationError(
                f"'{word}' is the name of both a job and a plugin.",
                "Rename the job.",
                project.jobs[word].location,
            )
        else:
            for task in project.jobs[word].words:
                yield from scanner.take((task, project.jobs[word].location))
    yield from scanner.end_pair()


def find_plugin_or_mapping(
    project: MeltanoProject, name: str, plugin_type: PluginType | None = None
) -> Plugin:
    """`invoke` and `config` take a mapping's name for its mapper, configured by that mapping."""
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
        for mapper in project.plugins_of(PluginType.MAPPERS):
            if not mapper.lacks_lock:
                mapper.raise_if_broken()  # That may be why its mappings are not known.
        known = [mapping.name for mapping in project.mappings]
        raise ConfigurationError(
            f"The project has no mapping '{name}'.", suggest(name, known), location
        )
    return matches[0]


class _Scanner:
    def __init__(self, project: MeltanoProject) -> None:
        self._project = project
        self._extractor: tuple[Plugin, Location | None] | None = None
        self._mappings: list[PluginMapping] = []
        self._has_loader = False

    def take(self, word: _Word) -> Iterator[Block | ConfigurationError]:
        try:
            yield from self._take(*word)
        except ConfigurationError as error:
            self._extractor = None  # The word may have been meant as a mapping.
            yield error

    def end_pair(self) -> Iterator[ConfigurationError]:
        if self._extractor and not self._has_loader:
            extractor, location = self._extractor
            yield ConfigurationError(
                f"The {extractor} is not followed by a loader.",
                "Write a pair as: extractor [mapping ...] loader.",
                location,
            )
        self._extractor, self._mappings, self._has_loader = None, [], False

    def _take(self, word: str, location: Location | None) -> Iterator[Block | ConfigurationError]:
        name, _, command = word.partition(":")
        plugin = self._project.find_plugin(name)
        is_mapper = plugin is None or plugin.type is PluginType.MAPPERS
        if is_mapper and any(mapping.name == word for mapping in self._project.mappings):
            if not self._extractor or self._has_loader:
                raise self._misplaced(
                    f"mapping '{word}'", "between an extractor and a loader", location
                )
            self._mappings.append(find_mapping(self._project, word, location))
        elif plugin is None:
            raise self._unknown(name, location)
        elif command or not plugin.type.is_singer:
            yield from self.end_pair()
            yield self._command(plugin, command or None, location)
        elif plugin.type is PluginType.EXTRACTORS:
            yield from self.end_pair()
            self._extractor = (plugin, location)
        elif plugin.type is PluginType.MAPPERS:
            raise ConfigurationError(
                f"'{name}' is a mapper; a pair names one of its mappings.",
                suggest(name, plugin.mappings),
                location,
            )
        elif self._extractor:
            self._has_loader = True
            yield Pair(self._extractor[0], plugin, tuple(self._mappings))
        else:
            raise self._misplaced(str(plugin), "after an extractor", location)

    def _command(self, plugin: Plugin, command: str | None, location: Location | None) -> Block:
        if plugin.type in (PluginType.FILES, PluginType.TRANSFORMS):
            raise ConfigurationError(f"The {plugin} is not something to run.", location=location)
        if command and not plugin.problem:
            plugin.command(command)
        return CommandBlock(plugin, command)

    def _misplaced(self, what: str, place: str, location: Location | None) -> ConfigurationError:
        return ConfigurationError(
            f"The {what} must come {place}.",
            "Write a pair as: extractor [mapping ...] loader.",
            location,
        )

    def _unknown(self, name: str, location: Location | None) -> ConfigurationError:
        project = self._project
        if name in project.jobs:
            message = f"The job '{name}' cannot be a task of another job."
            return ConfigurationError(message, "Write out its tasks there.", location)
        for mapper in project.plugins_of(PluginType.MAPPERS):
            if mapper.problem and not mapper.lacks_lock and self._extractor:
                # That may be why its mappings are not known.
                return ConfigurationError.of(mapper.problem)
        known = [part.name for parts in (project.plugins, project.mappings) for part in parts]
        return ConfigurationError(
            f"The project has no plugin, mapping or job '{name}'.",
            suggest(name, [*known, *project.jobs]),
            location,
        )
