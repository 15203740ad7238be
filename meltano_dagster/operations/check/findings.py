"""The findings of `check`, and the use of each plugin, which decides how grave they are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.operations.manage.install import scheduled_plugins
from meltano_dagster.operations.options import declared_env
from meltano_dagster.project.blocks import CommandBlock, valid_blocks
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.pairs import plan_pairs
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.project import MeltanoProject

Level = Literal["error", "warning", "note"]
LEVELS: tuple[Level, ...] = ("error", "warning", "note")


class Finding(Struct, frozen=True):
    """One thing that `check` reports.

    An error stops a run or spoils its result. A note tells what was assumed or not checked.
    `code` names the kind of finding, for programs. No text holds a setting's value.
    """

    level: Level
    code: str
    problem: Problem

    @property
    def code_in_runs(self) -> str | None:
        """The code that a run shows for the same problem, if that says more than its own."""
        code = self.problem.code
        return None if code in (self.code, ConfigurationError.default_code) else code


class Usage:
    """How the project uses each plugin: whether it is run, with which commands and which `env`."""

    def __init__(self, project: MeltanoProject) -> None:
        self._project = project
        self._parents = {plugin.parent for plugin in project.plugins}
        self._commands: dict[Plugin, set[str]] = defaultdict(set)
        self._envs: dict[Plugin, list[Mapping[str, str]]] = defaultdict(list)
        self._note_jobs_and_schedules()
        self._note_pairs()

    def is_run(self, plugin: Plugin) -> bool:
        return plugin in self._envs

    def level(self, plugin: Plugin) -> Level:
        """How grave it is that the plugin cannot run."""
        return "error" if self.is_run(plugin) else "warning"

    def is_template(self, plugin: Plugin) -> bool:
        """Whether it is there only for others to inherit from, and may leave settings to them."""
        return plugin in self._parents and not self.is_run(plugin)

    def commands(self, plugin: Plugin) -> list[str]:
        return sorted(self._commands[plugin])

    def envs(self, plugin: Plugin) -> list[Mapping[str, str]]:
        """What its jobs and schedules put in place of the shell. One is empty for a plain run."""
        return self._envs.get(plugin, [{}])

    def _note_jobs_and_schedules(self) -> None:
        project = self._project
        by_job: dict[str | None, list[Schedule]] = defaultdict(list)
        for schedule in project.schedules.values():
            by_job[schedule.job].append(schedule)
        for name, job in project.jobs.items():
            for block in valid_blocks(project, name):
                if isinstance(block, CommandBlock) and block.command:
                    self._commands[block.plugin].add(block.command)
                for each in by_job.get(name) or (None,):
                    self._note(block.plugins, declared_env(job, each))
        for schedule in by_job[None]:
            with suppress(ConfigurationError):  # That is the schedule's finding.
                self._note(scheduled_plugins(project, schedule), schedule.env)

    def _note_pairs(self) -> None:
        """Note the annotated pairs as run, and all if there are neither jobs nor schedules."""
        project = self._project
        has_only_pairs = not (project.jobs or project.schedules)
        for pair in plan_pairs(project):
            is_annotated = pair.loader.name in (pair.extractor.annotations.loaders or ())
            if is_annotated or (has_only_pairs and pair.extractor not in self._parents):
                self._note([p for p in (pair.extractor, pair.loader) if not self.is_run(p)], {})

    def _note(self, plugins: list[Plugin], env: Mapping[str, str]) -> None:
        for plugin in plugins:
            if env not in self._envs[plugin]:
                self._envs[plugin].append(env)
