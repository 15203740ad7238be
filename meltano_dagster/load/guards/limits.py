"""The limits of a bookmark: the filters that it moved under, and the loader that took its rows.

The rows that a filter kept out lie behind the bookmark, so a wider filter never brings them. And
another loader package may not take over the first one's rows, but delete them as an old version.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from meltano_dagster.load.guards.earlier_rows import reloading
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan, Part
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.plan.settings_receipt import digest_of, start_date_of
from meltano_dagster.load.stored.memory import Filter, Limits, LoadMemory
from meltano_dagster.plugins.requirements import package_of
from meltano_dagster.project.keys import flatten
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.singer.lookback import parse_time
from meltano_dagster.singer.stream_maps import StreamMap

# The end of a dotted name, such as `startDate` or `airbyte_config.replication_start_date`.
_NARROWING_SETTING = re.compile(
    r"(^|[._])((start|end|from|to)_?(date|time|datetime)|since|until|max_record_count)$",
    re.IGNORECASE,
)
# Such as `id > 190` or `updated_at >= '2024-01-01'`, which a greater value only narrows.
_LOWER_BOUND = re.compile(
    r"""([\w."'\[\]]+ *>=?) *['"]?(-?\d+(?:\.\d+)?|\d{4}-[\d:.TZ +-]+)['"]?"""
)


def limit_refusals(
    plan: LoadPlan, part: Part, memory: LoadMemory, resuming: Collection[str]
) -> list[Refusal]:
    """The refusals of streams whose bookmarks moved under a narrower filter, or another loader."""
    options, one_off = plan.request.options, plan.one_off
    if not (resuming and memory.limits) or options.accept_changes:
        return []
    limits = limits_of(plan.pipeline, part)
    judged = sorted(limits.keys() & memory.limits.keys() & {*resuming, ALL_STREAMS})

    def refusal(
        code: str, reason: str, judge: Callable[[Limits, Limits], str | None], accept: str
    ) -> list[Refusal]:
        facts = {name: judge(memory.limits[name], limits[name]) for name in judged}
        held = {name: fact for name, fact in facts.items() if fact}
        remedies = reloading(plan, held), Remedy("To go on as it is", "run", options={accept: True})
        return [Refusal(code, reason, held, remedies)] if held else []

    refusals = []
    if plan.has_own_settings:
        reason = "These streams would resume without the earlier rows that a filter kept out:"
        refusals += refusal("filter-widened", reason, widened, "accept_changes")
    if not (options.accept_destination or (one_off and one_off.is_elsewhere)):
        reason = "Another loader package made these streams' tables, and this one may delete rows:"
        refusals += refusal("loader-changed", reason, other_loader, "accept_destination")
    return refusals


def narrowing_of(route: StreamRoute) -> str | None:
    """Something that is known to keep some of a stream's rows from the loader, in words."""
    extractor = route.pipeline.extractor
    backfill = extractor.plugin.annotations.backfill
    of_windows = (backfill.start_setting, backfill.end_setting) if backfill else ()
    for name, setting in flatten(extractor.config()):
        if setting.value and (name in of_windows or _NARROWING_SETTING.search(name)):
            return f"`{name}`"
    if _section(_section(extractor.config(), "stream_options"), route.sent_as):
        return "`stream_options`"
    return "a `__filter__`" if any(entry.filters for entry in route.maps) else None


def limits_of(pipeline: Pipeline, part: Part) -> dict[str, Limits]:
    """By stream, the limits that a part runs under. With no catalog, all hold for all streams."""
    loader = pipeline.pair.loader
    package = package_of(loader.pip_url or "") or loader.definition.variant
    start_date = start_date_of(pipeline.extractor)
    common = [Filter("`start_date`", "", start_date)] if start_date else []

    def limits(clauses: list[Filter], maps: Sequence[StreamMap]) -> Limits:
        copies = tuple(entry.key for entry in maps if entry.is_copy)
        return Limits((*common, *clauses, *_map_filters(maps)), package, copies)

    if part.streams is None:
        names = [entry.source for maps in pipeline.all_maps for entry in maps.entries]
        met = [entry for name in names for entry in part.routes.uncatalogued(name).maps]
        return {ALL_STREAMS: limits([], met)}
    options = _section(pipeline.extractor.config(), "stream_options")
    if not (options or any(maps.entries for maps in pipeline.all_maps)):  # Spare a wide catalog.
        return dict.fromkeys(part.routes.by_id, limits([], ()))
    return {
        route.id: limits(_clause_filters(_section(options, route.sent_as)), route.maps)
        for route in part.routes
    }


def widened(old: Limits, new: Limits) -> str | None:
    """Which of the filters that a bookmark moved under is now wider or gone, in words."""
    for before in old.filters:
        if before.copy and before.copy not in new.copies:  # Its table is no longer loaded.
            continue
        own = [each for each in new.filters if each.copy == before.copy]
        same = [each for each in own if each.digest == before.digest]
        if not any(_is_as_narrow(each, before) for each in same):
            is_replaced = any(each.name == before.name for each in own)
            return f"{before.name} {'may let more rows through' if is_replaced else 'is gone'}"
    return None


def other_loader(old: Limits, new: Limits) -> str | None:
    """How the loader's package has changed, in words. A repository is the package of its name."""
    if not (old.loader and new.loader):
        return None
    if old.loader in _names(new.loader) or new.loader in _names(old.loader):
        return None
    return f"it was {old.loader}, and is now {new.loader}"


def _names(package: str) -> set[str]:
    return {package, package.replace("/", "-"), package.rpartition("/")[2]}


def _clause_filters(stream_options: Mapping[str, Any]) -> list[Filter]:
    """Those of MeltanoLabs' tap-postgres."""
    clauses = stream_options.get("custom_where_clauses")
    if not isinstance(clauses, list):
        return []
    return [filter_of("a clause of `custom_where_clauses`", str(clause)) for clause in clauses]


def _map_filters(maps: Sequence[StreamMap]) -> Iterator[Filter]:
    for entry in maps:
        if entry.drops_stream:
            yield filter_of("the map that dropped the stream", "dropped")
        elif entry.filters:
            found = filter_of("a `__filter__`", str(entry.directives["__filter__"]))
            yield replace(found, copy=entry.key) if entry.is_copy else found


def filter_of(name: str, condition: str) -> Filter:
    """A filter. Its condition may name a person, so only a bound is kept as it is."""
    bound = _LOWER_BOUND.fullmatch(condition.strip())
    subject = bound[1] if bound else condition
    return Filter(name, digest_of("".join(subject.split())), bound[2] if bound else None)


def _is_as_narrow(new: Filter, old: Filter) -> bool:
    if new.lowest is None or old.lowest is None or new.lowest == old.lowest:
        return new.lowest == old.lowest
    new_time, old_time = parse_time(new.lowest), parse_time(old.lowest)
    if new_time and old_time:
        return new_time >= old_time
    try:
        return Decimal(new.lowest) >= Decimal(old.lowest)
    except ArithmeticError:
        return False


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = config.get(name)
    return section if isinstance(section, Mapping) else {}
