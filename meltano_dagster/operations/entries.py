"""Adding, changing and removing jobs, schedules and environments."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.operations.editing import edit_file
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.entries import Environment, Job, Schedule, task_words
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.project.yaml.read import parse_yaml
from meltano_dagster.runtime.workspace import NO_ENVIRONMENT, Workspace

_PAIR_KEYS = ("extractor", "loader", "transform")


def add_job(workspace: Workspace, name: str, tasks: str) -> None:
    project = workspace.project
    if name.split() != [name] or project.find_plugin(name):
        raise ConfigurationError(
            f"'{name}' cannot be a job's name.", "Use one word that is no plugin's name."
        )
    _add(workspace, "jobs", {"name": name, "tasks": _checked_tasks(project, tasks)})


def set_job(workspace: Workspace, name: str, tasks: str) -> None:
    job, checked = workspace.project.job(name), _checked_tasks(workspace.project, tasks)
    with edit_file(workspace, job.location) as file:
        file.require(["jobs"], name).set(["tasks"], checked)


def add_schedule(workspace: Workspace, name: str, fields: Mapping[str, str]) -> None:
    """Add a schedule, whose `fields` are `interval`, and `job` or else those of a pair."""
    if "job" not in fields:
        fields = {**fields, "transform": fields.get("transform", "skip")}
    elif fields.get("transform") == "skip":
        fields = {key: value for key, value in fields.items() if key != "transform"}
    _check_schedule(fields, has_job="job" in fields)
    _add(workspace, "schedules", {"name": name, **fields})


def set_schedule(workspace: Workspace, name: str, fields: Mapping[str, str]) -> None:
    schedule = workspace.project.schedule(name)
    _check_schedule(fields, has_job=schedule.job is not None)
    with edit_file(workspace, schedule.location) as file:
        entry = file.require(["schedules"], name)
        for key, value in fields.items():
            entry.set([key], value)


def missing_from(project: MeltanoProject, fields: Mapping[str, str]) -> Problem | None:
    """What a schedule names, but the project lacks. As in Meltano, it may be added later."""
    try:
        if "job" in fields:
            project.job(fields["job"])
        for plugin_type in (PluginType.EXTRACTORS, PluginType.LOADERS):
            if plugin_type.singular in fields:
                project.plugin(fields[plugin_type.singular], plugin_type)
    except ConfigurationError as error:
        return replace(error.problem, code="schedule")
    return None


def add_environment(workspace: Workspace, name: str) -> None:
    if ":" in name or name.lower() in ("", NO_ENVIRONMENT):
        raise ConfigurationError(
            f"'{name}' cannot be an environment's name.",
            f"A colon separates the parts of a state ID, and '{NO_ENVIRONMENT}' means none.",
        )
    _add(workspace, "environments", {"name": name})


def remove(workspace: Workspace, section: str, entry: Job | Schedule | Environment) -> None:
    with edit_file(workspace, entry.location) as file:
        file.require([section], entry.name).remove()


def _add(workspace: Workspace, section: str, entry: Mapping[str, Any]) -> None:
    name = entry["name"]
    if not (name.strip() and name.isprintable()):
        raise ConfigurationError(f"{name!r} cannot be a name.", "Use one line of visible text.")
    with edit_file(workspace) as file:
        if name in getattr(workspace.project, section) or file.find([section], name):
            raise ConfigurationError(f"The project already has the {section[:-1]} '{name}'.")
        file.append([section], entry)


def _checked_tasks(project: MeltanoProject, text: str) -> list[Any]:
    tasks = parse_yaml(text, Path("--tasks"))
    words = list(task_words(tasks))
    if nested := [word for word in words if word in project.jobs]:
        raise ConfigurationError(f"The job '{nested[0]}' cannot be a task of another job.")
    if not parse_blocks(project, words):
        raise ConfigurationError("A job needs at least one task.")
    return tasks if isinstance(tasks, list) else [tasks]


def _check_schedule(fields: Mapping[str, str], *, has_job: bool) -> None:
    if any(key in fields for key in (_PAIR_KEYS if has_job else ["job"])):
        raise ConfigurationError(
            "A schedule runs a job, or else an extractor and a loader, and never both.",
            "To change its kind, remove it and add it again.",
        )
    if empty := [key for key, value in fields.items() if not value.strip()]:
        raise ConfigurationError(f"--{empty[0]} is empty.")
