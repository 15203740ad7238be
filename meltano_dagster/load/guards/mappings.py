"""The verdict on a pair's masks: its exclusions, and each plugin's maps in their order."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.load.guards.drift import Change, Outlines
from meltano_dagster.load.guards.map_settings import ignored_maps, misplaced_maps
from meltano_dagster.load.guards.mask_stages import Masks, MaskStage, Remembered
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Stream, columns_left_out, properties_of, takes_more
from meltano_dagster.singer.exclusion_check import Exclusions
from meltano_dagster.singer.map_conflicts import conflicts, malformed
from meltano_dagster.singer.mapping_check import MapMasks
from meltano_dagster.singer.stream_maps import Shape
from meltano_dagster.singer.unmatched import Unmatched

Found = list[tuple[MaskStage[Any], Refusal]]
"""What each stage refuses. One that holds back no stream is a warning."""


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
    change: Change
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
        )


def judge_settings(workspace: Workspace, pipeline: Pipeline) -> Verdict:
    """The verdict that takes no catalog. Each of its refusals stops the whole run."""
    refusals = [refusal for member in pipeline.members for refusal in misplaced_maps(member)]
    warnings: list[Refusal] = []
    for stage in Masks.of(pipeline, {}).maps:
        maps = stage.masks.maps
        refusals += _worded(pipeline, [(stage, each) for each in malformed(stage.masks)])
        for refusal in ignored_maps(workspace, stage.plugin, maps):
            (refusals if maps.changes_rows else warnings).append(refusal)
        if stage.plugin.type is PluginType.MAPPERS and not maps.is_readable:
            why = "It has neither `stream_maps` nor `transformations`, so we cannot read it."
            warnings += _worded(pipeline, [_unchecked(stage, why)])
    return Verdict(refusals, warnings)


def _unchecked(stage: MaskStage[MapMasks], why: str) -> tuple[MaskStage[MapMasks], Refusal]:
    reason = f"the work of {stage.masks.title} is unchecked. {why}"
    remedy = "Look at what it loads before you rely on it, and again when the source changes."
    return stage, Refusal("unchecked-mapping", reason, {}, [remedy])


def judge_catalog(
    pipeline: Pipeline,
    selection: Selection,
    remembered: Remembered,
    source: Outlines,
    drift: Mapping[str, Change],
    sent_names: Mapping[str, str],
) -> Verdict:
    """The verdict on a catalog. `sent_names` are those that earlier loads have shown."""
    masks = Masks.of(pipeline, remembered)
    exclusions = masks.select.masks
    if not (exclusions.texts or masks.has_maps):
        return Verdict()
    chosen = {stream.id: source[stream.id].columns for stream in selection.chosen}
    ids = {stream.id for stream in selection.streams}
    streams: list[Offered] = []
    found: Found = []
    for stream, entry in zip(selection.streams, selection.catalog["streams"], strict=True):
        id_, schema = stream.id, entry.get("schema")
        name = sent_names.get(id_) or (id_ if stream.name in ids else _name_in(masks, stream))
        if id_ not in chosen:
            streams.append(Offered(id_, name, schema, Change(), is_selected=False))
            continue
        # A tap that takes no catalog has had no `select` applied to it.
        kept = exclusions.kept(id_, entry) if selection.flag else set()
        keys = {*stream.key_properties, *filter(None, [stream.replication_key])}
        left_out = {*columns_left_out(entry), *exclusions.columns(id_, schema, kept)}
        change = masks.widened(drift.get(id_, Change()), id_, chosen[id_])
        streams.append(Offered(id_, name, schema, change, left_out, keys))
        if pipeline.loaded_as(name):
            found += [(masks.select, each) for each in exclusions.excluded_keys(id_, keys - kept)]
    verdict = verdict_of(pipeline, [*found, *judge_streams(masks.maps, masks.select, streams)])
    held = {stream for refusal in verdict.refusals for stream in refusal.streams}
    passing = {stream: columns for stream, columns in chosen.items() if stream not in held}
    return replace(verdict, matches=masks.to_remember(passing))


def _name_in(masks: Masks, stream: Stream) -> str:
    """A catalog gives a stream an ID and a name, and only a message tells which the tap uses.

    It is taken to be the one that the maps go by, and the message is then checked too.
    """
    for maps in (stage.masks.maps for stage in masks.maps):
        if set(maps.matching(stream.name)) - set(maps.matching(stream.id)):
            return stream.name
    return stream.id


def judge_streams(
    stages: Sequence[MaskStage[MapMasks]],
    select: MaskStage[Exclusions] | None,
    streams: Sequence[Offered],
) -> Found:
    """Follow streams through the maps and the exclusions, and note what each stage matches."""
    found: Found = []
    unlimited = {stream.id for stream in streams if stream.is_selected}
    last = max((n for n, stage in enumerate(stages) if stage.masks.maps.is_given), default=-1)
    shapes = [stream.shape for stream in streams] if last >= 0 else []
    for number, stage in enumerate(stages[: last + 1]):
        masks, maps, evidence = stage.masks, stage.masks.maps, stage.evidence
        selected = [shape for shape in shapes if shape.is_selected]
        if maps.is_given:
            masks.note(shapes, evidence)
            refusals = [*conflicts(masks, selected, evidence), *masks.missed(selected, evidence)]
            found += [(stage, refusal) for refusal in refusals]
            applied = ((s.origin, entry) for s in selected for entry in maps.applied(s.name))
            unlimited &= {origin for origin, entry in applied if not entry.is_allow_list}
        if number < last:
            answers = [maps.shapes(shape) for shape in shapes]
            if any(s.is_selected and not is_known for each, is_known in answers for s in each):
                why = f"The {stage.plugin} did not say what it makes of each stream, so the maps"
                found.append(_unchecked(stage, f"{why} after it may miss."))
            shapes = [shape for each, _ in answers for shape in each]
    if select and select.masks.texts:
        found += [(select, each) for each in _missed_exclusions(select, streams, unlimited)]
    return found


def _missed_exclusions(
    select: MaskStage[Exclusions], streams: Sequence[Offered], unlimited: Collection[str]
) -> Iterator[Refusal]:
    """`unlimited` are the streams that are loaded, and that no mapping's allow-list limits."""
    exposed = []
    for stream in streams:
        select.masks.note(stream.id, stream.schema, select.evidence)
        if stream.id in unlimited:
            change, left_out = stream.change, stream.change.blocked.union(stream.left_out)
            own = select.masks.exposed(stream.id, stream.schema, left_out, stream.keys)
            exposed.append(replace(own, is_new=change.is_new, new_columns=set(change.added)))
    return select.masks.missed(exposed, select.evidence)


def verdict_of(pipeline: Pipeline, found: Found) -> Verdict:
    refusals = [(stage, refusal) for stage, refusal in found if refusal.streams]
    warnings = [(stage, refusal) for stage, refusal in found if not refusal.streams]
    return Verdict(_worded(pipeline, refusals), _worded(pipeline, warnings))


def _worded(pipeline: Pipeline, found: Found) -> list[Refusal]:
    """Each reason once, with all of its streams. A plugin's `unmatched` line follows its last."""
    extractor = pipeline.extractor
    first: dict[str, tuple[MaskStage[Any], Refusal]] = {}
    streams: dict[str, dict[str, str]] = defaultdict(dict)
    entries: dict[Plugin, list[str]] = defaultdict(list)
    for stage, refusal in found:
        first.setdefault(refusal.reason, (stage, refusal))
        streams[refusal.reason] |= refusal.streams
        if isinstance(refusal, Unmatched):
            entries[stage.plugin] += refusal.entries
    last = {stage.plugin: text for text, (stage, r) in first.items() if isinstance(r, Unmatched)}
    result = []
    for text, (stage, refusal) in first.items():
        remedies = list(refusal.remedies)
        if last.get(stage.plugin) == text:
            remedies.append(_unmatched_line(stage.plugin, entries[stage.plugin]))
        place = extractor.settings.where("_select") if stage.id == "select" else None
        location = refusal.location or place or stage.plugin.location
        reason = f"For the {extractor.plugin}, {text}"
        result.append(Refusal(refusal.code, reason, streams[text], remedies, location))
    return result


def _unmatched_line(plugin: Plugin, entries: Sequence[str]) -> str:
    listed = list(dict.fromkeys([*plugin.annotations.unmatched, *entries]))
    return (
        f"If all of this is as you mean it, put this line under `annotations.dagster` of the "
        f"{plugin}:\n  unmatched: {json.dumps(listed, ensure_ascii=False)}"
    )
