"""The verdict on a pair's masks before it runs: on their settings, and on the catalog."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from meltano_dagster.load.guards.drift import Change, Outlines
from meltano_dagster.load.guards.map_settings import ignored_maps, misplaced_maps
from meltano_dagster.load.guards.masks import Found, Masks, Offered, Remembered, Verdict
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Stream, properties_of
from meltano_dagster.singer.map_conflicts import malformed


def judge_settings(workspace: Workspace, pipeline: Pipeline) -> Verdict:
    """The verdict that takes no catalog. Each of its refusals stops the whole run."""
    refusals = [refusal for member in pipeline.members for refusal in misplaced_maps(member)]
    warnings: list[Refusal] = []
    masks = Masks(pipeline, {}, is_whole=True)
    for plugin, own in masks.stages:
        refusals += masks.worded([(plugin, each) for each in malformed(own)])
        for refusal in ignored_maps(workspace, plugin, own.maps):
            (refusals if own.maps.changes_rows else warnings).append(refusal)
        if plugin.type is PluginType.MAPPERS and not own.maps.is_readable:
            why = "It has neither `stream_maps` nor `transformations`, so we cannot read it."
            warnings += masks.worded([(plugin, own.unchecked(why))])
    return Verdict(refusals, warnings)


def judge_catalog(
    pipeline: Pipeline,
    selection: Selection,
    remembered: Remembered,
    source: Outlines,
    drift: Mapping[str, Change],
    sent_names: Mapping[str, str],
) -> Verdict:
    """The verdict on a catalog. `sent_names` are those that earlier loads have shown."""
    masks = Masks(pipeline, remembered, is_whole=True)
    if not masks.are_given:
        return Verdict()
    exclusions, extractor = masks.exclusions, pipeline.pair.extractor
    chosen = {stream.id: source[stream.id].columns for stream in selection.chosen}
    streams: list[Offered] = []
    found: Found = []
    for stream, entry in zip(selection.streams, selection.catalog["streams"], strict=True):
        id_, schema = stream.id, entry.get("schema")
        is_ambiguous = stream.name not in selection.entries
        name = sent_names.get(id_) or (_name_in(pipeline, stream) if is_ambiguous else id_)
        if id_ not in chosen:
            streams.append(Offered(id_, name, schema, is_selected=False))
            continue
        # A tap that takes no catalog has had no `select` applied to it.
        kept = exclusions.kept(id_, entry) if selection.flag else set()
        keys = {*stream.key_properties, *filter(None, [stream.replication_key])}
        left_out = dict(properties_of(schema)).keys() - chosen[id_].keys()
        left_out.update(exclusions.columns(id_, schema, kept))
        change = masks.widened(drift.get(id_, Change()), id_, chosen[id_])
        streams.append(Offered(id_, name, schema, change, left_out, keys))
        if pipeline.loaded_as(name):
            found += [(extractor, each) for each in exclusions.excluded_keys(id_, keys - kept)]
    verdict = masks.verdict([*found, *masks.judge_maps(streams), *masks.judge_exclusions(streams)])
    held = {stream for refusal in verdict.refusals for stream in refusal.streams}
    passing = {stream: columns for stream, columns in chosen.items() if stream not in held}
    return replace(verdict, matches=masks.to_remember(passing))


def _name_in(pipeline: Pipeline, stream: Stream) -> str:
    """A catalog gives a stream an ID and a name, and only a message tells which the tap uses.

    It is taken to be the one that the maps go by, and the message is then checked too.
    """
    for maps in pipeline.all_maps:
        if set(maps.matching(stream.name)) - set(maps.matching(stream.id)):
            return stream.name
    return stream.id
