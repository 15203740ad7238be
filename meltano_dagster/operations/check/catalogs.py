"""The checks of `select` patterns, mappings and keys, against each extractor's catalog."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice

from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, Location, PluginFailedError, Problem, suggest
from meltano_dagster.load.guards.mappings import judge_settings
from meltano_dagster.load.guards.masks import Verdict
from meltano_dagster.load.guards.review import foreseen_masks
from meltano_dagster.load.plan.discovery import Selection, nothing_selected, select_streams
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.operations.check.findings import Finding, Level, Usage
from meltano_dagster.operations.check.keyless import check_keyless
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.pairs import plan_pairs, unmatched_globs
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin, Resolver
from meltano_dagster.settings.sources import is_stream_map_entry
from meltano_dagster.singer.rules import Pattern


def check_catalogs(
    context: RunContext,
    obstacles: Mapping[Plugin, str],
    incomplete: Collection[Plugin],
    *,
    discover: bool,
) -> Iterator[Finding]:
    """Check patterns, mappings and keys against catalogs, where an extractor has any to check."""
    workspace = context.workspace
    mapped = _mapped_pairs(workspace.resolver)
    by_extractor = _pairs_into_tables(workspace.resolver)
    usage = Usage(workspace.project)
    unchecked: dict[str, list[str]] = defaultdict(list)
    for extractor in workspace.project.plugins_of(PluginType.EXTRACTORS):
        has_rules = mapped[extractor] or _has_patterns(workspace.resolver, extractor)
        into_tables = by_extractor[extractor]
        may_start = discover and extractor not in obstacles and extractor not in incomplete
        if not (has_rules or (into_tables and may_start)):
            continue
        with workspace.with_env(usage.envs(extractor)[0]) as own:
            yield from _check_written_maps(own, mapped[extractor])
        if reason := obstacles.get(extractor) or (None if discover else "discovery is off"):
            unchecked[reason].append(extractor.name)
            continue
        try:
            scheduled = context.within(own)
            findings = list(_check_extractor(scheduled, extractor, mapped[extractor], into_tables))
        except PluginFailedError as error:
            if extractor in incomplete:
                unchecked["settings not in order"].append(extractor.name)
                continue
            message = f"The catalog of the {extractor} was not checked. {error.problem.message}"
            findings = [Finding("warning", "discovery", Problem(message, None, extractor.location))]
        except ConfigurationError as error:
            findings = [Finding("error", "catalog", error.problem.or_at(extractor.location))]
        yield from findings
    for reason, names in unchecked.items():
        message = f"Patterns and mappings were not checked for {', '.join(names)}: {reason}."
        yield Finding("note", "not-checked", Problem(message))


def check_overruled_patterns(extractor: ResolvedPlugin) -> Iterator[Finding]:
    """Find the patterns that select only what an exclusion leaves out. That takes no catalog."""
    try:
        patterns = {text: Pattern.parse(text) for text in extractor.settings["_select"] or []}
    except (ConfigurationError, TypeError):  # That is a finding of its own.
        return
    exclusions: dict[str | None, list[str]] = defaultdict(list)
    for text, pattern in patterns.items():
        if pattern.excludes:
            exclusions[None if _is_glob(pattern.stream) else pattern.stream].append(text)
    for text, pattern in patterns.items():
        candidates = () if pattern.excludes else (*exclusions[pattern.stream], *exclusions[None])
        if by := next((each for each in candidates if _overrules(patterns[each], pattern)), None):
            problem = Problem(
                f"The select pattern '{text}' of the {extractor.plugin} does not bring back what "
                f"'{by}' leaves out: an exclusion wins wherever it stands.",
                f"Narrow '{by}', or list what is wanted in place of it.",
                extractor.settings.where("_select"),
            )
            yield Finding("warning", "select", problem)


def _overrules(exclusion: Pattern, inclusion: Pattern) -> bool:
    """Whether the one leaves out all that the other names, or an object that holds it."""
    excluded, included = ((each.stream, *each.path) for each in (exclusion, inclusion))
    return len(excluded) <= len(included) and all(map(_covers, excluded, included))


def _covers(glob: str, other: str) -> bool:
    """Whether a glob is sure to match every name that another does."""
    is_comparable = not _is_glob(other) or not set("?[").intersection(glob + other)
    return glob in ("*", other) or (is_comparable and fnmatchcase(other, glob))


def _is_glob(text: str) -> bool:
    return bool(set("*?[").intersection(text))


def _has_patterns(resolver: Resolver, extractor: Plugin) -> bool:
    has_select = resolver.written(extractor).get("_select") not in (None, ["*.*"])
    return has_select or bool(extractor.annotations.streams)


def _has_own_maps(resolver: Resolver, pair: Pair) -> bool:
    return any(
        is_stream_map_entry(name) for each in pair.plugins for name in resolver.written(each)
    )


def _mapped_pairs(resolver: Resolver) -> dict[Plugin, list[Pair]]:
    project = resolver.project
    blocks = [block for name in project.jobs for block in valid_blocks(project, name)]
    for planned in plan_pairs(project):
        with suppress(ConfigurationError):  # That is a finding of its own.
            blocks.append(planned.pair(project))
    mapped: dict[Plugin, list[Pair]] = defaultdict(list)
    for block in dict.fromkeys(blocks):
        if isinstance(block, Pair) and (block.mappings or _has_own_maps(resolver, block)):
            mapped[block.extractor].append(block)
    return mapped


def _pairs_into_tables(resolver: Resolver) -> dict[Plugin, list[Pair]]:
    """By extractor, the pairs whose loader is known to fill the tables of a database."""
    pairs: dict[Plugin, list[Pair]] = defaultdict(list)
    for planned in plan_pairs(resolver.project):
        with suppress(ConfigurationError):  # That is a finding of its own.
            pair = planned.pair(resolver.project, planned.mappings or ())
            if Pipeline.resolve(resolver, pair).destination.family.is_known:
                pairs[pair.extractor].append(pair)
    return pairs


def _check_written_maps(workspace: Workspace, pairs: Sequence[Pair]) -> Iterator[Finding]:
    """What a run would refuse whatever the catalog holds."""
    for pair in pairs:
        with suppress(ConfigurationError):  # That is a finding about one of its plugins.
            pipeline = Pipeline.resolve(workspace.resolver, pair)
            yield from _findings(judge_settings(workspace, pipeline))


def _findings(verdict: Verdict, select: Location | None = None) -> Iterator[Finding]:
    """`select` is the place of the extractor's patterns, by which their findings are known."""
    levels: list[tuple[Level, Sequence[Refusal]]]
    levels = [("error", verdict.refusals), ("warning", verdict.warnings)]
    for level, refusals in levels:
        for each in refusals:
            hint = "\n".join(map(str, each.remedies))
            kind = "select" if select and each.location == select else "mapping"
            yield Finding(level, kind, Problem(each.message, hint, each.location, each.code))


def _check_extractor(
    context: RunContext, extractor: Plugin, pairs: Sequence[Pair], into_tables: Sequence[Pair]
) -> Iterator[Finding]:
    resolved = context.resolve(extractor)
    selection = select_streams(context.quiet(), resolved, refresh=True)
    if selection is None:
        message = f"The {extractor} has no catalog to check its patterns and mappings against."
        yield Finding("note", "not-checked", Problem(message, None, extractor.location))
        return
    streams = [stream.id for stream in selection.streams]
    masks = list(_check_masks(context, resolved, selection, pairs))
    yield from masks
    for pair in into_tables:
        yield from check_keyless(Pipeline.resolve(context.workspace.resolver, pair), selection)
    for problem in unmatched_globs(extractor, streams):
        yield Finding("warning", "annotation", problem)
    for pattern in selection.unmatched_patterns:
        if any(f"'{pattern}'" in finding.problem.message for finding in masks):
            continue
        parsed = Pattern.parse(pattern)
        problem = Problem(
            f"The select pattern '{pattern}' of the {extractor} matches nothing.",
            (None if parsed.stream in streams else suggest(parsed.stream, streams))
            or f"`meltano-dagster select {extractor.name} --list --all` shows what there is.",
            resolved.settings.where("_select"),
        )
        # Any other exclusion may be there as a precaution.
        yield Finding("warning" if parsed.excludes else "error", "select", problem)
    if selection.is_empty:
        yield Finding("warning", "select", nothing_selected(resolved))


def _check_masks(
    context: RunContext, extractor: ResolvedPlugin, selection: Selection, pairs: Sequence[Pair]
) -> Iterator[Finding]:
    """What a run of each pair would say. With no maps, any loader shows that of the exclusions."""
    workspace = context.workspace
    loaders = workspace.project.plugins_of(PluginType.LOADERS)
    plain = (Pair(extractor.plugin, loader) for loader in loaders if not loader.problem)
    unmapped = (pair for pair in plain if not _has_own_maps(workspace.resolver, pair))
    for pair in pairs or islice(unmapped, 1):
        if any(plugin.problem for plugin in pair.plugins):
            continue
        pipeline = replace(Pipeline.resolve(workspace.resolver, pair), context=context)
        if not judge_settings(workspace, pipeline).refusals:  # Those are findings already.
            verdict = foreseen_masks(workspace, pipeline, selection)
            yield from _findings(verdict, extractor.settings.where("_select"))
