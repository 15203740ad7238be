"""Blocks: the pairs and commands that the words after `run`, or in a job, stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, Location, suggest
from meltano_dagster.project.plugin import Plugin, PluginMapping, PluginType
from meltano_dagster.project.project import MeltanoProject, find_mapping, unreadable_mapper


class Pair(Struct, frozen=True):
    """An extractor and a loader, with the mappings between them."""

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


class CommandBlock(Struct, frozen=True):
    """One of a plugin's commands or, with none, the plugin's executable alone."""

    plugin: Plugin
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.plugin.name}:{self.command}" if self.command else self.plugin.name

    @property
    def plugins(self) -> list[Plugin]:
        return [self.plugin]

    def within(self, project: MeltanoProject) -> CommandBlock:
        plugin = project.plugin(self.plugin.name, self.plugin.type)
        if self.command:
            plugin.command(self.command)  # Without its lock file, its commands were not known.
        return CommandBlock(plugin, self.command)


Block = Pair | CommandBlock

_HOW_TO_PAIR = "Write a pair as: extractor [mapping ...] loader."


def parse_blocks(project: MeltanoProject, words: Sequence[str]) -> list[Block]:
    blocks = []
    for block in scan_blocks(project, words):
        if isinstance(block, ConfigurationError):
            raise block
        blocks.append(block)
    return blocks


def valid_blocks(project: MeltanoProject, job: str) -> list[Block]:
    """A job's blocks, less the faulty ones."""
    return [block for block in scan_blocks(project, [job]) if isinstance(block, Block)]


def scan_blocks(
    project: MeltanoProject, words: Sequence[str]
) -> Iterator[Block | ConfigurationError]:
    """Yield each block, and in place of a faulty one its error. A job stands for its tasks."""
    scanner = _Scanner(project)
    for word in words:
        if word not in project.jobs:
            yield from scanner.take(word, None)
        elif project.find_plugin(word):
            yield ConfigurationError(
                f"'{word}' is the name of both a job and a plugin.",
                "Rename the job.",
                project.jobs[word].location,
            )
        else:
            for task in project.jobs[word].words:
                yield from scanner.take(task, project.jobs[word].location)
    yield from scanner.end_pair()


class _MisplacedError(ConfigurationError):
    """A loader or a mapping that is not where a pair has one."""

    def __init__(self, what: str, place: str, location: Location | None) -> None:
        super().__init__(f"The {what} must come {place}.", _HOW_TO_PAIR, location)


class _Scanner:
    """A reader of one word after another, which remembers the pair that is under way."""

    def __init__(self, project: MeltanoProject) -> None:
        self._project = project
        self._extractor: tuple[Plugin, Location | None] | None = None
        self._mappings: list[PluginMapping] = []
        self._has_loader = False
        self._is_after_fault = False

    def take(self, word: str, location: Location | None) -> Iterator[Block | ConfigurationError]:
        try:
            yield from self._take(word, location)
        except _MisplacedError as error:
            if not self._is_after_fault:  # The rest of a broken pair is not a second fault.
                yield error
        except ConfigurationError as error:
            yield error
        else:
            self._is_after_fault = False
            return
        self._extractor = None  # The word may have been meant as a mapping.
        self._is_after_fault = True

    def end_pair(self) -> Iterator[ConfigurationError]:
        if self._extractor and not self._has_loader:
            extractor, location = self._extractor
            yield ConfigurationError(
                f"The {extractor} is not followed by a loader.",
                _HOW_TO_PAIR,
                location,
            )
        self._extractor, self._mappings, self._has_loader = None, [], False

    def _take(self, word: str, location: Location | None) -> Iterator[Block | ConfigurationError]:
        name, _, command = word.partition(":")
        plugin = self._project.find_plugin(name)
        is_mapper = plugin is None or plugin.type is PluginType.MAPPERS
        if is_mapper and any(mapping.name == word for mapping in self._project.mappings):
            if not self._extractor or self._has_loader:
                raise _MisplacedError(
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
            raise _MisplacedError(str(plugin), "after an extractor", location)

    def _command(self, plugin: Plugin, command: str | None, location: Location | None) -> Block:
        if plugin.type in (PluginType.FILES, PluginType.TRANSFORMS):
            raise ConfigurationError(f"The {plugin} is not something to run.", location=location)
        if command and not plugin.problem:
            plugin.command(command)
        return CommandBlock(plugin, command)

    def _unknown(self, name: str, location: Location | None) -> ConfigurationError:
        project = self._project
        if name in project.jobs:
            message = f"The job '{name}' cannot be a task of another job."
            return ConfigurationError(message, "Write out its tasks there.", location)
        if self._extractor and (problem := unreadable_mapper(project)):
            return ConfigurationError.of(problem)
        known = [part.name for parts in (project.plugins, project.mappings) for part in parts]
        return ConfigurationError(
            f"The project has no plugin, mapping or job '{name}'.",
            suggest(name, [*known, *project.jobs]),
            location,
        )
