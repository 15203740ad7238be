"""Which of the project's plugins a command is about."""

from __future__ import annotations

from collections.abc import Sequence

from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.blocks import parse_blocks
from meltano_dagster.runtime.pairs import scheduled_pair
from meltano_dagster.runtime.transforms import transformer_of


def chosen_plugins(
    project: MeltanoProject, plugin_type: PluginType | None, names: Sequence[str]
) -> list[Plugin]:
    """With no names, all of the type. A name that the project lacks is an error."""
    for name in names:
        project.plugin(name, plugin_type)
    return [
        plugin
        for plugin in project.plugins
        if plugin_type in (None, plugin.type) and (not names or plugin.name in names)
    ]


def scheduled_plugins(project: MeltanoProject, schedule: Schedule) -> list[Plugin]:
    if schedule.job:
        job = project.job(schedule.job, schedule.location)
        return [plugin for block in parse_blocks(project, [job.name]) for plugin in block.plugins]
    transformers = [] if schedule.transform == "skip" else [transformer_of(project)]
    return [*scheduled_pair(project, schedule).plugins, *transformers]
