"""A pair's masks in their order, each with what it has matched in earlier loads."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.load.guards.drift import Change
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.stored.contract import StageMatches, digest_of
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.exclusion_check import Exclusions
from meltano_dagster.singer.mapping_check import MapMasks
from meltano_dagster.singer.unmatched import Evidence, Matches, entry_for

T = TypeVar("T")
Remembered = Mapping[str, StageMatches]
"""By a stage's ID, what its masks have ever matched."""

_SHAPING = ("stream_maps", "flattening_enabled", "flattening_max_depth", "flattening_separator")
# 0.2.0 stored a longer digest, of another thing. What it had matched still holds.
_OLD_DIGEST_LENGTH = 64


class MaskStage(Struct, Generic[T], frozen=True):
    """One plugin's maps, or the exclusions. Its `id` names the stages before it too."""

    id: str
    plugin: Plugin
    masks: T
    digest: str
    """Of the maps before it. Once they change, what it matched earlier excuses nothing."""
    evidence: Evidence


class Masks(Struct, frozen=True):
    """All that hides something of a pair's streams."""

    select: MaskStage[Exclusions]
    maps: Sequence[MaskStage[MapMasks]]
    """Those of the extractor, of each mapper and of the loader."""
    passed: Matches
    """The streams that have passed these very masks, with their columns."""

    @classmethod
    def of(cls, pipeline: Pipeline, remembered: Remembered, *, is_whole: bool = True) -> Masks:
        pair = pipeline.pair
        stages: list[MaskStage[MapMasks]] = []

        def stage(id_: str, plugin: Plugin, masks: T) -> MaskStage[T]:
            earlier = [[each.masks.maps.config.get(name) for name in _SHAPING] for each in stages]
            digest = digest_of(json.dumps(earlier, default=str))
            listed = {*pair.extractor.annotations.unmatched, *plugin.annotations.unmatched}
            evidence = Evidence(listed, _recalled(remembered.get(id_), digest), is_whole=is_whole)
            return MaskStage(id_, plugin, masks, digest, evidence)

        select = stage("select", pair.extractor, exclusions_of(pipeline.extractor))
        own = MapMasks(pipeline.extractor_maps, "its own `stream_maps`")
        stages.append(stage("extractor", pair.extractor, own))
        for mapping, maps in zip(pair.mappings, pipeline.stream_maps, strict=True):
            masks = MapMasks(maps, f"the mapping '{mapping.name}'")
            stages.append(stage(f"{stages[-1].id} {mapping.name}", mapping.mapper, masks))
        last = MapMasks(pipeline.loader_maps, f"the `stream_maps` of the {pair.loader}")
        stages.append(stage(f"{stages[-1].id} > {pair.loader.name}", pair.loader, last))
        return cls(select, stages, _recalled(remembered.get(f"{stages[-1].id} passed"), ""))

    @property
    def has_maps(self) -> bool:
        return any(stage.masks.maps.is_given for stage in self.maps)

    def widened(self, change: Change, stream: str, columns: Iterable[str]) -> Change:
        """A stream's change, with all that is new to these masks.

        Accepting it, or a load with other masks, must not make a renamed column an old one.
        """
        known = self.passed.get(stream)
        added = {*change.added, *(column for column in columns if known and column not in known)}
        is_new = change.is_new or (bool(self.passed) and known is None)
        return replace(change, is_new=is_new, added=tuple(sorted(added)))

    def to_remember(self, passing: Mapping[str, Iterable[str]]) -> Remembered:
        """What has matched, now or before, and the streams and columns that have passed."""
        stages: list[MaskStage[Any]] = [self.select, *self.maps]
        records = {
            stage.id: _stored(stage.digest, stage.evidence.before, stage.evidence.now)
            for stage in stages
            if stage.evidence.now
        }
        return {**records, f"{self.maps[-1].id} passed": _stored("", self.passed, passing)}


def exclusions_of(extractor: ResolvedPlugin) -> Exclusions:
    settings = extractor.settings
    # `select` does not apply to a catalog that is read from a file.
    return Exclusions([] if settings["_catalog"] else settings["_select"] or [])


def _recalled(stored: StageMatches | None, digest: str) -> Matches:
    if stored and (stored["digest"] == digest or len(stored["digest"]) == _OLD_DIGEST_LENGTH):
        keys = stored["matches"].items()
        return {entry_for(key, rule): set(each) for key, own in keys for rule, each in own.items()}
    return {}


def _stored(digest: str, before: Matches, now: Mapping[str, Iterable[str]]) -> StageMatches:
    both = {id_: {*before.get(id_, ()), *now.get(id_, ())} for id_ in (*before, *now)}
    return {"digest": digest, "matches": {id_: {"": sorted(each)} for id_, each in both.items()}}
