"""The verdict on a pair's masks: its exclusions, and each plugin's maps in their order."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from meltano_dagster.load.contract import StageMatches, digest_of
from meltano_dagster.load.guards.drift import Change, Outline, Outlines
from meltano_dagster.load.guards.map_settings import ignored_maps, misplaced_maps
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import (
    Stream,
    columns_left_out,
    properties_of,
    takes_more,
)
from meltano_dagster.singer.exclusion_check import (
    Exclusions,
    Exposed,
    excluded_keys,
    note_exclusions,
    selected_columns,
    unmatched_exclusions,
)
from meltano_dagster.singer.map_conflicts import conflicts, malformed
from meltano_dagster.singer.mapping_check import note_matches, unmatched_keys, unmatched_rules
from meltano_dagster.singer.stream_maps import Shape, StreamMaps
from meltano_dagster.singer.unmatched import KEY, Evidence, Matches, Unmatched, note

Remembered = Mapping[str, StageMatches]
"""By a stage's ID, what its keys and rules have ever matched."""

Passed = Mapping[str, list[str]]
"""The streams that have passed a pair's masks, with their columns if a mask hides one."""

_SELECT = "select"
_PASSED = "(passed)"
_SHAPING = ("stream_maps", "flattening_enabled", "flattening_max_depth", "flattening_separator")
# 0.2.0 stored a longer digest, of another thing. What it had matched still holds.
_OLD_DIGEST_LENGTH = 64


@dataclass(frozen=True)
class Verdict:
    """What a pair's masks hold back, what they only warn of, and what to remember of them."""

    refusals: Sequence[Refusal] = ()
    warnings: Sequence[Refusal] = ()
    matches: Remembered = field(default_factory=dict)


@dataclass(frozen=True)
class MapStage:
    """One plugin's maps, or the exclusions. Its `id` names the stages before it too."""

    id: str
    title: str
    plugin: Plugin
    maps: StreamMaps
    digest: str
    """Of the maps before it. Once they change, what it matched earlier excuses nothing."""
    evidence: Evidence

    @property
    def matches(self) -> StageMatches:
        """What it has matched, now or before."""
        merged: Matches = {}
        for key, rules in (*self.evidence.before.items(), *self.evidence.now.items()):
            for rule, streams in rules.items():
                note(merged, key, rule, streams)
        listed = {k: {r: sorted(each) for r, each in rules.items()} for k, rules in merged.items()}
        return {"digest": self.digest, "matches": listed}


def exclusions_of(extractor: ResolvedPlugin) -> Exclusions:
    settings = extractor.settings
    # `select` does not apply to a catalog that is read from a file.
    return Exclusions([] if settings["_catalog"] else settings["_select"] or [])


def stages_of(
    pipeline: Pipeline, remembered: Remembered, *, is_whole: bool = True
) -> list[MapStage]:
    """The exclusions, and then the maps of the extractor, of each mapper and of the loader."""
    pair = pipeline.pair
    places = [
        (_SELECT, "its `select`", pair.extractor, StreamMaps({})),
        ("extractor", "its own `stream_maps`", pair.extractor, pipeline.extractor_maps),
    ]
    for mapping, maps in zip(pair.mappings, pipeline.stream_maps, strict=True):
        title = f"the mapping '{mapping.name}'"
        places.append((f"{places[-1][0]} {mapping.name}", title, mapping.mapper, maps))
    path, title = f"{places[-1][0]} > {pair.loader.name}", f"the `stream_maps` of the {pair.loader}"
    places.append((path, title, pair.loader, pipeline.loader_maps))

    stages: list[MapStage] = []
    for id_, title, plugin, maps in places:
        earlier = [[each.maps.config.get(name) for name in _SHAPING] for each in stages]
        digest = digest_of(json.dumps(earlier, default=str))
        listed = {*pair.extractor.annotations.unmatched, *plugin.annotations.unmatched}
        evidence = Evidence(listed, _recalled(remembered.get(id_), digest), is_whole=is_whole)
        stages.append(MapStage(id_, title, plugin, maps, digest, evidence))
    return stages


def _recalled(stored: StageMatches | None, digest: str) -> Matches:
    if stored is None or not (
        stored["digest"] == digest or len(stored["digest"]) == _OLD_DIGEST_LENGTH
    ):
        return {}
    return {
        k: {r: set(each) for r, each in rules.items()} for k, rules in stored["matches"].items()
    }


def passed_before(stages: Sequence[MapStage], remembered: Remembered) -> Passed:
    record = remembered.get(f"{stages[-1].id} {_PASSED}")
    return record["matches"].get(_PASSED, {}) if record else {}


def new_to_masks(change: Change, stream: str, outline: Outline, passed: Passed) -> Change:
    """A stream's change, with all that is new to these masks.

    Accepting it, or a load with other masks, must not make a renamed column an old one.
    """
    known = passed.get(stream)
    unknown = outline.columns.keys() - known if known else ()
    is_new = change.is_new or (bool(passed) and known is None)
    return replace(change, is_new=is_new, added=tuple(sorted({*change.added, *unknown})))


def to_remember(stages: Sequence[MapStage], before: Passed, passing: Outlines) -> Remembered:
    """What the stages have matched, and which streams and columns have passed them."""
    matches = {stage.id: stage.matches for stage in stages if stage.evidence.now}
    masked: set[str] = set()
    for id_, each in matches.items():
        for rules in each["matches"].values():
            masked.update(*(s for rule, s in rules.items() if rule != KEY or id_ == _SELECT))
    passed = dict(before)
    for stream, outline in passing.items():
        columns = outline.columns if stream in masked else ()
        passed[stream] = sorted({*before.get(stream, ()), *columns})
    return {**matches, f"{stages[-1].id} {_PASSED}": {"digest": "", "matches": {_PASSED: passed}}}


def judge_settings(workspace: Workspace, pipeline: Pipeline) -> Verdict:
    """The verdict that takes no catalog. Each of its refusals stops the whole run."""
    refusals = [refusal for member in pipeline.members for refusal in misplaced_maps(member)]
    warnings: list[Refusal] = []
    for stage in stages_of(pipeline, {})[1:]:
        refusals += _worded(pipeline, [(stage, r) for r in malformed(stage.maps, stage.title)])
        for refusal in ignored_maps(workspace, stage.plugin, stage.maps):
            (refusals if _may_hide(stage.maps) else warnings).append(refusal)
        if stage.plugin.type is PluginType.MAPPERS and not stage.maps.is_readable:
            why = "It has neither `stream_maps` nor `transformations`, so we cannot tell"
            warnings.append(_unchecked(stage, f"{why} what it hides, or how it renames."))
    return Verdict(refusals, warnings)


def _may_hide(maps: StreamMaps) -> bool:
    """Whether they do more than rename streams, choose keys and add columns that start with `_`."""
    for entry in (maps.default, *maps.entries):
        others = {name: rule for name, rule in entry.rules.items() if rule.drops or name[:1] != "_"}
        if replace(entry, rules=others).changes_rows:
            return True
    return False


def _unchecked(stage: MapStage, why: str) -> Refusal:
    reason = f"The work of {stage.title} is unchecked. {why}"
    remedy = "Look at what it loads before you rely on it, and again when the source changes."
    return Refusal("unchecked-mapping", reason, {}, [remedy], stage.plugin.location)


def judge_catalog(
    pipeline: Pipeline,
    selection: Selection,
    remembered: Remembered,
    source: Outlines,
    drift: Mapping[str, Change],
    sent_names: Mapping[str, str],
) -> Verdict:
    """The verdict on a catalog. `sent_names` are those that earlier loads have shown."""
    select, *stages = stages_of(pipeline, remembered)
    exclusions = exclusions_of(pipeline.extractor)
    if not (exclusions.texts or any(stage.maps.is_given for stage in stages)):
        return Verdict()
    chosen = {stream.id for stream in selection.chosen}
    ids = {stream.id for stream in selection.streams}
    passed = passed_before(stages, remembered)
    changes = {n: new_to_masks(drift.get(n, Change()), n, source[n], passed) for n in chosen}
    shapes = []
    for stream, entry in zip(selection.streams, selection.catalog["streams"], strict=True):
        name = sent_names.get(stream.id) or _name_in_maps(stream, stages, ids)
        shape = shape_of(name, stream.id, entry.get("schema"), changes.get(stream.id, Change()))
        is_chosen = stream.id in chosen
        left_out = columns_left_out(entry) if is_chosen else ()
        shapes.append(replace(without(shape, left_out), is_selected=is_chosen))
    found, warnings, unlimited = judge_maps(stages, shapes)

    if exclusions.texts:
        loaded = {id_ for id_ in chosen if pipeline.loaded_as(id_)}
        missed = _judge_exclusions(
            exclusions, selection, changes, select.evidence, loaded, unlimited
        )
        found += [(select, refusal) for refusal in missed]
    verdict = verdict_of(pipeline, found)
    free = chosen.difference(*(refusal.streams for refusal in verdict.refusals))
    matches = to_remember([select, *stages], passed, {name: source[name] for name in free})
    return Verdict(verdict.refusals, [*warnings, *verdict.warnings], matches)


def _judge_exclusions(
    exclusions: Exclusions,
    selection: Selection,
    changes: Mapping[str, Change],
    evidence: Evidence,
    loaded: set[str],
    unlimited: set[str],
) -> Iterator[Refusal]:
    exposed = []
    for stream, entry in zip(selection.streams, selection.catalog["streams"], strict=True):
        schema, change = entry.get("schema"), changes.get(stream.id, Change())
        note_exclusions(evidence.now, exclusions, stream.id, schema)
        if stream.id not in loaded:
            continue
        # A tap that takes no catalog has had no `select` applied to it.
        kept = selected_columns(entry) if selection.flag else set()
        keys = {*stream.key_properties, *filter(None, [stream.replication_key])}
        yield from excluded_keys(exclusions, stream.id, keys - kept)
        if stream.id in unlimited:
            excluded = exclusions.columns(stream.id, schema, kept)
            left_out = {*excluded, *columns_left_out(entry), *change.blocked}
            exposed.append(Exposed(stream.id, schema, left_out, keys, change.is_new, change.added))
    yield from unmatched_exclusions(exclusions, exposed, evidence)


def _name_in_maps(stream: Stream, stages: Sequence[MapStage], ids: set[str]) -> str:
    """A catalog gives a stream an ID and a name, and only a message tells which the tap uses.

    It is taken to be the one that the maps go by, and the message is then checked too.
    """
    if stream.name in ids:
        return stream.id
    for stage in stages:
        by_id = stage.maps.matching(stream.id)
        if any(entry not in by_id for entry in stage.maps.matching(stream.name)):
            return stream.name
    return stream.id


def shape_of(name: str, origin: str, schema: object, change: Change) -> Shape:
    properties = dict(properties_of(schema))
    added = (path for path in change.added if path not in change.blocked)
    # A new property makes its column new.
    new = frozenset(path if path in properties else path.partition(".")[0] for path in added)
    is_open = not properties or takes_more(schema)
    shape = Shape(name, origin, properties, is_open, is_new=change.is_new, new_columns=new)
    return without(shape, change.blocked)


def without(shape: Shape, columns: Iterable[str]) -> Shape:
    removed = shape.properties.keys() & set(columns)
    if not removed:
        return shape
    properties = {name: each for name, each in shape.properties.items() if name not in removed}
    return replace(shape, properties=properties, removed=shape.removed | removed)


Found = list[tuple[MapStage, Refusal]]


def judge_maps(
    stages: Sequence[MapStage], shapes: Sequence[Shape]
) -> tuple[Found, list[Refusal], set[str]]:
    """Follow streams through the maps, and add what they match to each stage's evidence.

    Beside what was found and the warnings, this gives the streams that no allow-list limits.
    """
    found: Found = []
    warnings = []
    unlimited = {shape.origin for shape in shapes}
    last = max((n for n, stage in enumerate(stages) if stage.maps.is_given), default=-1)
    for number, stage in enumerate(stages[: last + 1]):
        maps, evidence = stage.maps, stage.evidence
        selected = [shape for shape in shapes if shape.is_selected]
        if maps.is_given:
            note_matches(evidence.now, maps, shapes)
            for check in (conflicts, unmatched_keys, unmatched_rules):
                found += [(stage, each) for each in check(maps, stage.title, selected, evidence)]
            unlimited &= {
                shape.origin
                for shape in selected
                if not all(entry.is_allow_list for entry in maps.applied(shape.name))
            }
        if number < last:
            answers = [maps.shapes(shape) for shape in shapes]
            if any(s.is_selected and not known for each, known in answers for s in each):
                why = f"The {stage.plugin} did not say what it makes of each stream, so the maps"
                warnings.append(_unchecked(stage, f"{why} after it may miss."))
            shapes = [shape for each, _ in answers for shape in each]
    return found, warnings, unlimited


def verdict_of(pipeline: Pipeline, found: Found) -> Verdict:
    """What was found, in words. What holds back no stream is a warning."""
    refusals = [(stage, refusal) for stage, refusal in found if refusal.streams]
    warnings = [(stage, refusal) for stage, refusal in found if not refusal.streams]
    return Verdict(_worded(pipeline, refusals), _worded(pipeline, warnings))


def _worded(pipeline: Pipeline, found: Found) -> list[Refusal]:
    """Each reason once, with all of its streams. A plugin's `unmatched` line follows its last."""
    extractor = pipeline.extractor
    first: dict[str, tuple[MapStage, Refusal]] = {}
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
        place = extractor.settings.where("_select") if stage.id == _SELECT else None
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


def unmapped_batch(pipeline: Pipeline, sent: str, sources: Iterable[str]) -> Iterator[Refusal]:
    """Why a stream must not be sent as `BATCH` files, which the SDK hands on as they are.

    `sources` are the names that it has before the extractor's own maps.
    """
    extractor, names = pipeline.pair.extractor, list(sources)
    for stage in stages_of(pipeline, {})[1:]:
        entries = [e for n in names for e in (stage.maps.primary(n), *stage.maps.applied(n))]
        if any(entry.changes_rows for entry in entries):
            reason = (
                f"The {extractor} sends '{sent}' as batch files, to which {stage.title} cannot be "
                "applied."
            )
            remedy = "Remove the extractor's `batch_config`, or the data would be loaded unchanged."
            yield Refusal("batch-unmasked", reason, {}, [remedy], extractor.location)
            return
        is_first = stage.plugin is extractor
        names = [sent] if is_first else [out for name in names for out in stage.maps.outputs(name)]
