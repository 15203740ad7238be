"""The limits of a bookmark: the filters that it moved under, and the loader that took its rows.

The rows that a filter kept out lie behind the bookmark, so a wider filter never brings them. And
another loader package may not take over the first one's rows, but delete them as an old version.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from meltano_dagster.load.guards.settings import digest_of, start_date_of
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import ALL_STREAMS, Part
from meltano_dagster.load.stored.memory import Filter, Limits
from meltano_dagster.plugins.requirements import package_of
from meltano_dagster.singer.lookback import parse_time
from meltano_dagster.singer.stream_maps import StreamMap

# Such as `id > 190` or `updated_at >= '2024-01-01'`, which a greater value only narrows.
_LOWER_BOUND = re.compile(
    r"""([\w."'\[\]]+ *>=?) *['"]?(-?\d+(?:\.\d+)?|\d{4}-[\d:.TZ +-]+)['"]?"""
)


def limits_of(pipeline: Pipeline, part: Part) -> dict[str, Limits]:
    """By stream, the limits that a part runs under. With no catalog, all hold for all streams."""
    loader = pipeline.pair.loader
    package = package_of(loader.pip_url or "") or loader.definition.variant
    start_date = start_date_of(pipeline.extractor)
    common = [Filter("`start_date`", "", start_date)] if start_date else []
    options = _section(pipeline.extractor.config(), "stream_options")
    if part.streams is None:
        all_maps = (pipeline.extractor_maps, *pipeline.stream_maps, pipeline.loader_maps)
        names = [entry.source for maps in all_maps for entry in maps.entries]
        filters = [each for name in names for each in _map_filters(pipeline, name)]
        return {ALL_STREAMS: Limits((*common, *filters), package)}
    limits = {}
    for route in part.routes:
        clauses = _section(options, route.sent_as).get("custom_where_clauses")
        filters = [*common, *_clause_filters(clauses), *_map_filters(pipeline, route.sent_as)]
        limits[route.id] = Limits(tuple(filters), package)
    return limits


def widened(old: Limits, new: Limits) -> str | None:
    """Which of the filters that a bookmark moved under is now wider or gone, in words."""
    for before in old.filters:
        same = [each for each in new.filters if each.digest == before.digest]
        if not any(_is_as_narrow(each, before) for each in same):
            is_replaced = any(each.name == before.name for each in new.filters)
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


def _clause_filters(clauses: Any) -> list[Filter]:
    """Those of MeltanoLabs' tap-postgres."""
    if not isinstance(clauses, list):
        return []
    return [filter_of("a clause of `custom_where_clauses`", str(clause)) for clause in clauses]


def map_entries(pipeline: Pipeline, name: str) -> Iterator[StreamMap]:
    """The map that is in force for a stream in each plugin on its way."""
    for maps in (pipeline.extractor_maps, *pipeline.stream_maps, pipeline.loader_maps):
        if maps.is_given:
            yield maps.primary(name)
            name = next(iter(maps.outputs(name)), name)


def _map_filters(pipeline: Pipeline, name: str) -> Iterator[Filter]:
    for entry in map_entries(pipeline, name):
        if entry.drops_stream:
            yield filter_of("the map that dropped the stream", "dropped")
        elif entry.filters:
            yield filter_of("a `__filter__`", str(entry.directives["__filter__"]))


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
