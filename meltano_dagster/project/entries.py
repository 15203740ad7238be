"""Environments, jobs and schedules, and how each is read from its entry."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError, Location, Problem, Warn
from meltano_dagster.project.annotations import Annotations, read_annotations
from meltano_dagster.project.fields import Fields
from meltano_dagster.project.intervals import cron_of
from meltano_dagster.project.plugin import Configuration, Plugin, PluginType
from meltano_dagster.project.plugin_reader import PLUGIN_KEYS, extra_keys, read_configuration
from meltano_dagster.project.yaml.read import YamlMap

TRANSFORM_MODES = ("skip", "only", "run")


class Environment(Confidential, frozen=True, eq=False):
    """A named layer of variables and plugin settings, such as `dev` or `prod`."""

    name: str
    env: YamlMap
    plugins: Mapping[tuple[PluginType, str], Configuration]
    state_id_suffix: str | None
    location: Location | None

    def configuration(self, plugin: Plugin) -> Configuration:
        return self.plugins.get((plugin.type, plugin.name), Configuration())


class Job(Struct, frozen=True):
    """A named sequence of pairs and commands.

    `tasks` are as written, and `words` are the same as they would follow `run`.
    """

    name: str
    tasks: list[Any]
    words: tuple[str, ...]
    env: YamlMap
    annotations: Annotations
    location: Location | None


class Schedule(Struct, frozen=True):
    """Either a job, or an extractor and a loader, at an interval."""

    name: str
    interval: str | None
    job: str | None
    extractor: str | None
    loader: str | None
    transform: str
    env: YamlMap
    annotations: Annotations
    location: Location | None

    @property
    def cron(self) -> str | None:
        return cron_of(self.interval)


def task_words(tasks: Any, location: Location | None = None) -> Iterator[str]:
    if isinstance(tasks, str):
        yield from tasks.split()
    elif isinstance(tasks, list):
        for task in tasks:
            yield from task_words(task, location)
    else:
        raise ConfigurationError(
            "A job's tasks must be text, or lists of text.",
            "Write a command as plugin:command, with no space after the colon.",
            location,
        )


def read_environment(entry: Fields, warn: Warn) -> Environment:
    name = entry.required_text("name")
    if ":" in name:
        raise entry.error("name", "free of colons, which separate the parts of a state ID")
    config = entry.section("config")
    by_type = config.section("plugins")
    problems = [
        *entry.unknown_keys(["name", "config", "env", "state_id_suffix", "annotations"]),
        *config.unknown_keys(["plugins"]),
        *by_type.unknown_keys([plugin_type.value for plugin_type in PluginType]),
    ]
    read_annotations(entry, "environment", Annotations(), warn)  # It takes none.
    plugins: dict[tuple[PluginType, str], Configuration] = {}
    for plugin_type in PluginType:
        for plugin in by_type.entries(plugin_type.value, plugin_type.singular):
            problems += plugin.unknown_keys([*PLUGIN_KEYS, *extra_keys(plugin_type)])
            read_annotations(plugin, "environment", Annotations(), warn)
            key = (plugin_type, plugin.required_text("name"))
            if key in plugins:
                problems.append(repeated(plugin, plugins[key].location))
            plugins.setdefault(key, read_configuration(plugin))
    for problem in problems:
        warn(problem)
    return Environment(
        name, entry.variables(), plugins, entry.text("state_id_suffix"), entry.location
    )


def read_job(entry: Fields, inherited: Annotations, warn: Warn) -> Job:
    for problem in entry.unknown_keys(["name", "tasks", "env", "annotations"]):
        warn(problem)
    tasks = entry.data.get("tasks") or []
    return Job(
        name=entry.required_text("name"),
        tasks=tasks if isinstance(tasks, list) else [tasks],
        words=tuple(task_words(tasks, entry.where("tasks"))),
        env=entry.variables(),
        annotations=read_annotations(entry, "job", inherited, warn),
        location=entry.location,
    )


def read_schedule(entry: Fields, inherited: Annotations, warn: Warn) -> Schedule:
    known = ["name", "interval", "job", "extractor", "loader", "transform", "start_date", "env"]
    for problem in entry.unknown_keys([*known, "annotations"]):
        warn(problem)
    job = entry.text("job")
    return Schedule(
        name=entry.required_text("name"),
        interval=entry.text("interval"),
        job=job,
        extractor=None if job else entry.required_text("extractor"),
        loader=None if job else entry.required_text("loader"),
        transform=entry.choice("transform", TRANSFORM_MODES) or "skip",
        env=entry.variables(),
        annotations=read_annotations(entry, "schedule", inherited, warn),
        location=entry.location,
    )


def repeated(entry: Fields, first: Location | None) -> Problem:
    return Problem(
        f"The {entry.what} is defined twice; the first is at {first}.",
        "Remove or rename one of them.",
        entry.location,
        code="project",
    )


def endless_circle(job: Job, jobs: Mapping[str, Job]) -> Problem | None:
    """The fault of a job whose `after` annotations lead back to itself."""
    earlier = list(job.annotations.after)
    for name in earlier:  # The list grows as it is walked.
        if name in jobs:
            earlier += [other for other in jobs[name].annotations.after if other not in earlier]
    if job.name not in earlier:
        return None
    message = f"The job '{job.name}' comes after itself, so it would never stop running."
    return Problem(message, "Remove an `after` from that circle.", job.location, code="annotation")
