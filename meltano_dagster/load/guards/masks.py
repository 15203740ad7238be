"""A pair's masks in their order, and their verdict on streams from a catalog or from messages."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.load.guards.drift import Change
from meltano_dagster.load.plan.applied_maps import ways_through
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.stored.contract import StageMatches, digest_of
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.catalog import properties_of, takes_more
from meltano_dagster.singer.exclusion_check import Exclusions
from meltano_dagster.singer.map_conflicts import conflicts
from meltano_dagster.singer.mapping_check import MapMasks
from meltano_dagster.singer.stream_maps import Shape
from meltano_dagster.singer.unmatched import Evidence, Matches, Unmatched, entry_for

Remembered = Mapping[str, StageMatches]
"""By a stage's ID, which names the stages before it too, what its masks have ever matched."""
Found = list[tuple[Plugin, Refusal]]
"""What is wrong with each plugin's masks. A refusal that holds back no stream is a warning."""

_SHAPING = ("stream_maps", "flattening_enabled", "flattening_max_depth", "flattening_separator")
# 0.2.0 stored a longer digest, of another thing. What it had matched still holds.
_OLD_DIGEST_LENGTH = 64


class Verdict(Struct, frozen=True):
    """What a pair's masks hold back, what they only warn of, and what to remember of them."""

    refusals: Sequence[Refusal] = ()
    warnings: Sequence[Refusal] = ()
    matches: Remembered = field(default_factory=dict)


class Offered(Struct, frozen=True):
    """A stream as a catalog or a message describes it."""

    id: str
    name: str
    """The one that the first maps get it under."""
    schema: Any
    change: Change = Change()
    left_out: Collection[str] = ()
    """Its columns that are not selected or are excluded, whether or not the schema lists them."""
    keys: Collection[str] = ()
    is_selected: bool = True

    @property
    def shape(self) -> Shape:
        listed = dict(properties_of(self.schema))
        removed = self.change.blocked.union(self.left_out)
        # A new property makes its column new.
        added = (path for path in self.change.added if path not in removed)
        return Shape(
            self.name,
            self.id,
            {name: schema for name, schema in listed.items() if name not in removed},
            is_open=not listed or takes_more(self.schema),
            removed=frozenset(name for name in removed if name in listed or "." not in name),
            is_selected=self.is_selected,
            is_new=self.change.is_new,
            new_columns=frozenset(p if p in listed else p.partition(".")[0] for p in added),
            keys=self.keys,
        )


class Masks:
    """All that hides something of a pair's streams: the exclusions, and each plugin's maps.

    Without `is_whole`, they judge messages, which have been through the extractor's own maps.
    """

    def __init__(self, pipeline: Pipeline, remembered: Remembered, *, is_whole: bool) -> None:
        self._pipeline = pipeline
        self._evidence: dict[str, tuple[str, Evidence]] = {}
        pair, settings = pipeline.pair, pipeline.extractor.settings

        def evidence(id_: str, plugin: Plugin, earlier: Sequence[MapMasks]) -> Evidence:
            # Once the maps before a stage change, what it matched earlier excuses nothing.
            shaping = [[each.maps.config.get(name) for name in _SHAPING] for each in earlier]
            digest = digest_of(json.dumps(shaping, default=str))
            listed = {*pair.extractor.annotations.unmatched, *plugin.annotations.unmatched}
            found = Evidence(listed, _recalled(remembered.get(id_), digest), is_whole=is_whole)
            self._evidence[id_] = digest, found
            return found

        # `select` does not apply to a catalog that is read from a file.
        select = [] if settings["_catalog"] else settings["_select"] or []
        where = settings.where("_select")
        self.exclusions = Exclusions(select, evidence("select", pair.extractor, []), where)

        labels = [("extractor", "its own `stream_maps`")]
        labels += [(f" {each.name}", f"the mapping '{each.name}'") for each in pair.mappings]
        labels += [(f" > {pair.loader.name}", f"the `stream_maps` of the {pair.loader}")]
        plugins = [pair.extractor, *(each.mapper for each in pair.mappings), pair.loader]
        self.maps: list[MapMasks] = []
        id_ = ""
        for plugin, maps, (step, title) in zip(plugins, pipeline.all_maps, labels, strict=True):
            id_ += step
            self.maps.append(MapMasks(maps, title, evidence(id_, plugin, self.maps)))
        self.stages = list(zip(plugins, self.maps, strict=True))[0 if is_whole else 1 :]
        """The maps that are judged, each with its plugin."""
        self.has_maps = any(maps.is_given for maps in pipeline.all_maps)
        self._passed_id = f"{id_} passed"
        self._passed = _recalled(remembered.get(self._passed_id), "")
        """The streams that have passed these very masks, with their columns."""

    @property
    def are_given(self) -> bool:
        return self.has_maps or bool(self.exclusions.texts)

    def widened(self, change: Change, stream: str, columns: Collection[str]) -> Change:
        """A stream's change, with all that is new to these masks.

        Accepting it, or a load with other masks, must not make a renamed column an old one.
        """
        known = self._passed.get(stream)
        added = set(columns) - known if known else set()
        is_new = change.is_new or (bool(self._passed) and known is None)
        return replace(change, is_new=is_new, added=tuple(sorted(added.union(change.added))))

    def judge_maps(self, streams: Sequence[Offered]) -> Found:
        return follow(self.stages, [stream.shape for stream in streams]) if self.has_maps else []

    def judge_exclusions(self, streams: Sequence[Offered]) -> Found:
        exclusions, exposed = self.exclusions, []
        for stream in streams if exclusions.texts else ():
            exclusions.note(stream.id, stream.schema)
            if stream.is_selected and self._is_unlimited(stream.name):
                change, left_out = stream.change, stream.change.blocked.union(stream.left_out)
                own = exclusions.exposed(stream.id, stream.schema, left_out, stream.keys)
                exposed.append(replace(own, is_new=change.is_new, new_columns=set(change.added)))
        return [(self._pipeline.pair.extractor, each) for each in exclusions.missed(exposed)]

    def _is_unlimited(self, stream: str) -> bool:
        """Whether some form of a stream is loaded that no allow-list limits."""
        ways = ways_through(self._pipeline.all_maps, stream)
        return not all(any(entry.is_allow_list for entry in met) for _, met in ways)

    def verdict(self, found: Found) -> Verdict:
        refusals = [(plugin, refusal) for plugin, refusal in found if refusal.streams]
        warnings = [(plugin, refusal) for plugin, refusal in found if not refusal.streams]
        return Verdict(self.worded(refusals), self.worded(warnings))

    def worded(self, found: Found) -> list[Refusal]:
        """Each reason once, with all its streams. A plugin's `unmatched` line follows its last."""
        first: dict[str, tuple[Plugin, Refusal]] = {}
        streams: dict[str, dict[str, str]] = defaultdict(dict)
        entries: dict[Plugin, list[str]] = defaultdict(list)
        for plugin, refusal in found:
            first.setdefault(refusal.reason, (plugin, refusal))
            streams[refusal.reason] |= refusal.streams
            if isinstance(refusal, Unmatched):
                entries[plugin] += refusal.entries
        last = {plugin: text for text, (plugin, r) in first.items() if isinstance(r, Unmatched)}
        result = []
        for text, (plugin, refusal) in first.items():
            remedies = list(refusal.remedies)
            if last.get(plugin) == text:
                remedies.append(_unmatched_line(plugin, entries[plugin]))
            reason = f"For the {self._pipeline.pair.extractor}, {text}"
            location = refusal.location or plugin.location
            result.append(Refusal(refusal.code, reason, streams[text], remedies, location))
        return result

    def to_remember(self, passing: Mapping[str, Iterable[str]]) -> Remembered:
        """What has matched, now or before, and the streams and columns that have passed."""
        records = {
            id_: _stored(digest, evidence.before, evidence.now)
            for id_, (digest, evidence) in self._evidence.items()
            if evidence.now
        }
        if not self.has_maps:  # A column can be lost only where a mask looks for one.
            watched = self.exclusions.look_into
            passing = {name: columns if watched(name) else () for name, columns in passing.items()}
        return {**records, self._passed_id: _stored("", self._passed, passing)}


def follow(stages: Sequence[tuple[Plugin, MapMasks]], shapes: Sequence[Shape]) -> Found:
    """Judge each plugin's maps on the streams as they reach it, and note what those match."""
    if not any(masks.maps.is_given for _, masks in stages):
        return []
    (plugin, masks), *later = stages
    found: list[Refusal] = []
    if masks.maps.is_given:
        masks.note(shapes)
        selected = [shape for shape in shapes if shape.is_selected]
        found += [*conflicts(masks, selected), *masks.missed(selected)]
    if any(each.maps.is_given for _, each in later):
        answers = [masks.maps.shapes(shape) for shape in shapes]
        shapes = [shape for each, _ in answers for shape in each]
        if any(s.is_selected and not is_known for each, is_known in answers for s in each):
            why = f"The {plugin} did not say what it makes of each stream, so the maps after it"
            found.append(masks.unchecked(f"{why} may miss."))
    return [*((plugin, refusal) for refusal in found), *follow(later, shapes)]


def _unmatched_line(plugin: Plugin, entries: Sequence[str]) -> str:
    listed = list(dict.fromkeys([*plugin.annotations.unmatched, *entries]))
    return (
        f"If all of this is as you mean it, put this line under `annotations.dagster` of the "
        f"{plugin}:\n  unmatched: {json.dumps(listed, ensure_ascii=False)}"
    )


def _recalled(stored: StageMatches | None, digest: str) -> Matches:
    if stored and (stored["digest"] == digest or len(stored["digest"]) == _OLD_DIGEST_LENGTH):
        keys = stored["matches"].items()
        return {entry_for(key, rule): set(each) for key, own in keys for rule, each in own.items()}
    return {}


def _stored(digest: str, before: Matches, now: Mapping[str, Iterable[str]]) -> StageMatches:
    both = {id_: {*before.get(id_, ()), *now.get(id_, ())} for id_ in {**before, **now}}
    return {"digest": digest, "matches": {id_: {"": sorted(each)} for id_, each in both.items()}}
