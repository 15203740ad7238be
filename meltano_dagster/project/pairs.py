"""A project's pairs: which extractors go with which loaders, and through which mappings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, Problem, suggest
from meltano_dagster.project.annotations import matches
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.entries import Job, Schedule
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject, find_mapping, unreadable_mapper

_Plugins = tuple[Plugin, Plugin]


class PlannedPair(Struct, frozen=True):
    """A pair that has assets. `mappings` is None where the project does not settle them."""

    extractor: Plugin
    loader: Plugin
    mappings: tuple[str, ...] | None
    schedule: Schedule | None = None
    """The one schedule that the pair is known from, which gives it its state ID and `env`."""
    may_be_template: bool = False
    """Whether nothing names the pair, and its extractor may be there only to be inherited from."""
    job: Job | None = None
    """A job whose `env` all of the pair's jobs have, and which its assets therefore have too."""

    @property
    def env(self) -> Mapping[str, str]:
        source = self.schedule or self.job
        return source.env if source else {}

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
                code="unsettled-mappings",
            )
        mappings = tuple(find_mapping(project, name, self.extractor.location) for name in names)
        return Pair(self.extractor, self.loader, mappings)


class _Use(Struct, frozen=True):
    """One task of a job that runs a pair."""

    job: Job
    mappings: tuple[str, ...]


def pair_key(extractor: str, loader: str) -> str:
    return f"{loader}/{extractor}"


def plan_pairs(project: MeltanoProject, with_state: Collection[str] = ()) -> list[PlannedPair]:
    """The pairs that the project names, those that have state, and those with its only loader.

    `with_state` holds the keys of the pairs that have state.
    """
    in_jobs, schedules = _uses_in_jobs(project), _schedules(project)
    extractors = [e for e in project.plugins_of(PluginType.EXTRACTORS) if _may_be_paired(e)]
    loaders = project.plugins_of(PluginType.LOADERS)
    chosen = dict.fromkeys([*in_jobs, *schedules])
    for extractor in extractors:
        for loader in loaders:
            is_annotated = loader.name in (extractor.annotations.loaders or ())
            if is_annotated or pair_key(extractor.name, loader.name) in with_state:
                chosen[extractor, loader] = None
    planned = [
        _planned(project, plugins, in_jobs.get(plugins, []), schedules.get(plugins, []))
        for plugins in chosen
    ]
    if only := only_loader(project, planned):
        paired = {extractor for extractor, _ in chosen}
        planned += [
            PlannedPair(e, only, _mappings(project, e, []), may_be_template=_is_parent(project, e))
            for e in extractors
            if e not in paired and not is_template(project, e)
        ]
    return planned


def plan_pair(project: MeltanoProject, extractor: Plugin, loader: Plugin) -> PlannedPair:
    """A pair that the project itself does not make."""
    return _planned(project, (extractor, loader), [], [])


def pair_named(project: MeltanoProject, extractor: str, loader: str) -> PlannedPair:
    """The pair of these plugins, as the project plans it if it names that pair."""
    plugins = (
        project.plugin(extractor, PluginType.EXTRACTORS),
        project.plugin(loader, PluginType.LOADERS),
    )
    named = (each for each in plan_pairs(project) if (each.extractor, each.loader) == plugins)
    return next(named, None) or plan_pair(project, *plugins)


def only_loader(project: MeltanoProject, pairs: Collection[PlannedPair]) -> Plugin | None:
    """The project's one loader, not counting a template that none of these pairs uses."""
    used = {planned.loader for planned in pairs}
    loaders = project.plugins_of(PluginType.LOADERS)
    real = [loader for loader in loaders if loader in used or not is_template(project, loader)]
    return real[0] if len(real) == 1 else None


def is_template(project: MeltanoProject, plugin: Plugin) -> bool:
    """Whether others inherit from a plugin that the project's files give no config of its own."""
    environments = project.environments.values()
    layers = [plugin.configuration, *(each.configuration(plugin) for each in environments)]
    has_config = any(not name.startswith("_") for layer in layers for name in layer.values)
    return _is_parent(project, plugin) and not has_config


def unpaired_extractors(project: MeltanoProject, pairs: Collection[PlannedPair]) -> list[Plugin]:
    """The extractors whose streams wait for a loader to be chosen."""
    paired = {planned.extractor for planned in pairs}
    extractors = project.plugins_of(PluginType.EXTRACTORS)
    return [each for each in extractors if each not in paired and _may_be_paired(each)]


def no_loader(project: MeltanoProject, extractor: Plugin) -> Problem:
    """What to tell of an unpaired extractor."""
    loaders = project.plugins_of(PluginType.LOADERS)
    names = [loader.name for loader in loaders if not is_template(project, loader)]
    hint = "Add one with `meltano-dagster add`."
    if names:
        hint = (
            "Name the pair in a job, or give the extractor "
            f"`annotations: {{dagster: {{loaders: [NAME]}}}}`, where NAME is {' or '.join(names)}."
        )
    message = f"No loader is chosen for the {extractor}, so Dagster cannot materialize its streams."
    return Problem(message, hint, extractor.location, code="no-loader")


def unmatched_globs(extractor: Plugin, streams: Collection[str]) -> Iterator[Problem]:
    """A problem for each glob of the `streams` annotation that none of the known streams match."""
    for glob in extractor.annotations.streams:
        if streams and not any(matches(each, glob) for each in streams):
            message = f"'{glob}', under `streams`, matches no selected stream of the {extractor}."
            yield Problem(message, suggest(glob, streams), extractor.location, code="annotation")


def missing_loaders(project: MeltanoProject, pairs: Collection[PlannedPair]) -> list[Problem]:
    """A problem for each unpaired extractor but the templates, which need no loader."""
    unpaired = unpaired_extractors(project, pairs)
    return [no_loader(project, each) for each in unpaired if not is_template(project, each)]


def scheduled_pair(project: MeltanoProject, schedule: Schedule) -> Pair:
    """The pair of a schedule that names no job. It cannot name mappings, so it has the pair's."""
    extractor = project.plugin(schedule.extractor or "", PluginType.EXTRACTORS, schedule.location)
    loader = project.plugin(schedule.loader or "", PluginType.LOADERS, schedule.location)
    planned = PlannedPair(extractor, loader, standing_mappings(project, extractor, loader))
    return planned.pair(project)


def standing_mappings(
    project: MeltanoProject, extractor: Plugin, loader: Plugin
) -> tuple[str, ...] | None:
    """The mappings that the project always gives a pair: all its jobs', or else its annotation's.

    None means that each of its jobs gives it some, and they disagree.
    """
    used = [use.mappings for use in _uses_in_jobs(project).get((extractor, loader), [])]
    mappings = _mappings(project, extractor, used)
    return mappings if used and all(used) else mappings or ()


def _planned(
    project: MeltanoProject,
    plugins: _Plugins,
    in_jobs: Sequence[_Use],
    schedules: Sequence[Schedule],
) -> PlannedPair:
    if in_jobs or not schedules:
        mappings = _mappings(project, plugins[0], [use.mappings for use in in_jobs])
        job = in_jobs[0].job if in_jobs and not schedules else None
        is_shared = job and job.env and all(use.job.env == job.env for use in in_jobs)
        return PlannedPair(*plugins, mappings, job=job if is_shared else None)
    schedule = schedules[0] if len(schedules) == 1 else None
    return PlannedPair(*plugins, standing_mappings(project, *plugins), schedule)


def _may_be_paired(extractor: Plugin) -> bool:
    return extractor.annotations.loaders != ()


def _is_parent(project: MeltanoProject, plugin: Plugin) -> bool:
    return any(other.parent is plugin for other in project.plugins)


def _uses_in_jobs(project: MeltanoProject) -> dict[_Plugins, list[_Use]]:
    uses: dict[_Plugins, list[_Use]] = defaultdict(list)
    for job in project.jobs.values():
        for block in valid_blocks(project, job.name):
            if isinstance(block, Pair):
                mappings = tuple(mapping.name for mapping in block.mappings)
                uses[block.extractor, block.loader].append(_Use(job, mappings))
    return uses


def _schedules(project: MeltanoProject) -> dict[_Plugins, list[Schedule]]:
    schedules: dict[_Plugins, list[Schedule]] = defaultdict(list)
    for schedule in project.schedules.values():
        extractor = project.find_plugin(schedule.extractor or "", PluginType.EXTRACTORS)
        loader = project.find_plugin(schedule.loader or "", PluginType.LOADERS)
        if extractor and loader:
            schedules[extractor, loader].append(schedule)
    return schedules


def _mappings(
    project: MeltanoProject, extractor: Plugin, used: Sequence[tuple[str, ...]]
) -> tuple[str, ...] | None:
    agreed = used[0] if len(set(used)) == 1 else None
    if agreed:
        return agreed
    if extractor.annotations.mappings is not None:
        return extractor.annotations.mappings
    if agreed == ():
        return ()
    return None if project.mappings or unreadable_mapper(project) else ()
