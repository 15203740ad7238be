"""Which extractors go with which loaders, and through which mappings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject, find_mapping, unreadable_mapper


@dataclass(frozen=True)
class PlannedPair:
    """A pair as an asset. `mappings` is None where the project does not settle them."""

    extractor: Plugin
    loader: Plugin
    mappings: tuple[str, ...] | None
    schedule: Schedule | None = None
    """The one schedule that the pair is known from, which gives it its state ID and `env`."""
    may_be_template: bool = False
    """Whether nothing names the pair, and its extractor may be there only to be inherited from."""

    @property
    def key(self) -> str:
        return pair_key(self.extractor.name, self.loader.name)

    def pair(self, project: MeltanoProject, chosen: Sequence[str] | None = None) -> Pair:
        """The pair to run. A mapping may mask personal data, so none is ever skipped on a guess."""
        names = self.mappings if chosen is None else chosen
        if names is None:
            known = ", ".join(sorted({mapping.name for mapping in project.mappings}))
            raise ConfigurationError(
                f"The project does not say which mappings ({known}) go between "
                f"'{self.extractor.name}' and '{self.loader.name}'.",
                "Choose them as `mappings` in the launchpad, or for good under the extractor's "
                "`annotations: {dagster: {mappings: [...]}}`. An empty list means none.",
                self.extractor.location,
            )
        mappings = tuple(find_mapping(project, name, self.extractor.location) for name in names)
        return Pair(self.extractor, self.loader, mappings)


def pair_key(extractor: str, loader: str) -> str:
    return f"{loader}/{extractor}"


def scheduled_pair(project: MeltanoProject, schedule: Schedule) -> Pair:
    """The pair of a schedule that names no job. It cannot name mappings, so it has the pair's."""
    extractor = project.plugin(schedule.extractor or "", PluginType.EXTRACTORS, schedule.location)
    loader = project.plugin(schedule.loader or "", PluginType.LOADERS, schedule.location)
    planned = PlannedPair(extractor, loader, standing_mappings(project, extractor, loader))
    return planned.pair(project)


def plan_pairs(project: MeltanoProject) -> list[PlannedPair]:
    """The pairs that jobs, schedules and annotations name, then those that are implied."""
    uses = _uses_in_jobs(project)
    schedules: dict[tuple[Plugin, Plugin], list[Schedule]] = defaultdict(list)
    for schedule in project.schedules.values():
        extractor = project.find_plugin(schedule.extractor or "", PluginType.EXTRACTORS)
        loader = project.find_plugin(schedule.loader or "", PluginType.LOADERS)
        if extractor and loader:
            uses.setdefault((extractor, loader), [])
            schedules[extractor, loader].append(schedule)

    extractors = project.plugins_of(PluginType.EXTRACTORS)
    for extractor in extractors:
        for name in extractor.annotations.loaders or ():
            if loader := project.find_plugin(name, PluginType.LOADERS):
                uses.setdefault((extractor, loader), [])
    loaders = project.plugins_of(PluginType.LOADERS)
    named = set(uses)
    if len(loaders) == 1 or not uses:
        paired = {extractor for extractor, _ in uses}
        free = [e for e in extractors if e not in paired and e.annotations.loaders != ()]
        uses.update({(extractor, loader): [] for extractor in free for loader in loaders})
    parents = {extractor.parent for extractor in extractors}

    return [
        PlannedPair(
            *plugins,
            standing_mappings(project, *plugins)
            if schedules[plugins] and not used
            else _mappings(project, plugins[0], used),
            schedules[plugins][0] if not used and len(schedules[plugins]) == 1 else None,
            may_be_template=plugins not in named and plugins[0] in parents,
        )
        for plugins, used in uses.items()
    ]


def plan_pair(project: MeltanoProject, extractor: Plugin, loader: Plugin) -> PlannedPair:
    """A pair that the project itself does not make."""
    return PlannedPair(extractor, loader, _mappings(project, extractor, []))


def standing_mappings(
    project: MeltanoProject, extractor: Plugin, loader: Plugin
) -> tuple[str, ...] | None:
    """The mappings that the project always gives a pair: all its jobs', or else its annotation's.

    None means that each of its jobs gives it some, and they disagree.
    """
    used = _uses_in_jobs(project).get((extractor, loader), [])
    mappings = _mappings(project, extractor, used)
    return mappings if used and all(used) else mappings or ()


def _uses_in_jobs(project: MeltanoProject) -> dict[tuple[Plugin, Plugin], list[tuple[str, ...]]]:
    """For each pair, the mappings of each task that runs it."""
    uses: dict[tuple[Plugin, Plugin], list[tuple[str, ...]]] = defaultdict(list)
    for block in (block for name in project.jobs for block in valid_blocks(project, name)):
        if isinstance(block, Pair):
            uses[block.extractor, block.loader].append(tuple(m.name for m in block.mappings))
    return uses


def _mappings(
    project: MeltanoProject, extractor: Plugin, used: Sequence[tuple[str, ...]]
) -> tuple[str, ...] | None:
    agreed = used[0] if len(set(used)) == 1 else None
    if agreed or (agreed is not None and extractor.annotations.mappings is None):
        return agreed
    if extractor.annotations.mappings is not None:
        return extractor.annotations.mappings
    return None if project.mappings or unreadable_mapper(project) else ()
