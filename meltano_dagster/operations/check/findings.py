"""What a check reports, and how the project runs each plugin, which decides how gravely."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.operations.manage.install import scheduled_plugins
from meltano_dagster.project.blocks import CommandBlock, valid_blocks
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.pairs import plan_pairs
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject

Level = Literal["error", "warning", "note"]
LEVELS: tuple[Level, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """An error stops a run or spoils its result. A note tells what was assumed or not checked.

    `code` names the kind of finding, for programs. No text holds a setting's value.
    """

    level: Level
    code: str
    problem: Problem


class Usage:
    def __init__(self, project: MeltanoProject) -> None:
        self._project = project
        self._parents = {plugin.parent for plugin in project.plugins}
        self._commands: dict[Plugin, set[str]] = defaultdict(set)
        self._schedules: dict[Plugin, dict[str | None, Schedule | None]] = defaultdict(dict)
        self._note_jobs_and_schedules()
        self._note_pairs()

    def is_run(self, plugin: Plugin) -> bool:
        return plugin in self._schedules

    def is_template(self, plugin: Plugin) -> bool:
        """Whether it is there only for others to inherit from, and may leave settings to them."""
        return plugin in self._parents and not self.is_run(plugin)

    def commands(self, plugin: Plugin) -> list[str]:
        return sorted(self._commands[plugin])

    def schedules(self, plugin: Plugin) -> list[Schedule | None]:
        """Those whose `env` it runs with. None stands for a run without any."""
        return list(self._schedules[plugin].values()) if self.is_run(plugin) else [None]

    def _note_jobs_and_schedules(self) -> None:
        project = self._project
        by_job: dict[str | None, list[Schedule]] = defaultdict(list)
        for schedule in project.schedules.values():
            by_job[schedule.job].append(schedule)
        for name in project.jobs:
            for block in valid_blocks(project, name):
                if isinstance(block, CommandBlock) and block.command:
                    self._commands[block.plugin].add(block.command)
                for each in by_job.get(name) or (None,):
                    self._note(block.plugins, each)
        for schedule in by_job[None]:
            with suppress(ConfigurationError):  # That is the schedule's finding.
                self._note(scheduled_plugins(project, schedule), schedule)

    def _note_pairs(self) -> None:
        """With neither jobs nor schedules, and no choice of loader, the pairs are what is run."""
        project = self._project
        has_one_loader = len(project.plugins_of(PluginType.LOADERS)) == 1
        has_only_pairs = has_one_loader and not (project.jobs or project.schedules)
        for pair in plan_pairs(project):
            is_annotated = pair.loader.name in (pair.extractor.annotations.loaders or ())
            if is_annotated or (has_only_pairs and pair.extractor not in self._parents):
                self._note([p for p in (pair.extractor, pair.loader) if not self.is_run(p)], None)

    def _note(self, plugins: list[Plugin], schedule: Schedule | None) -> None:
        with_env = schedule if schedule and schedule.env else None
        for plugin in plugins:
            self._schedules[plugin][with_env.name if with_env else None] = with_env
