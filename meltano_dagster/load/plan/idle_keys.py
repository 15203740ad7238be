"""The keys of streams that a tap with `stream_maps` of its own is not asked for.

The Singer SDK sets up such a stream's map all the same, on no columns, and fails for lack of the
key. So the key goes. The rules stay, since a tap may send a stream that it was not asked for.
"""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import replace

from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import CatalogEntry

_KEY = "__key_properties__"


def without_idle_keys(
    pipeline: Pipeline, selection: Selection, asked: Collection[str]
) -> tuple[ResolvedPlugin, Selection]:
    """The extractor and its catalog, with no key for a mapped stream that is left out."""
    extractor, maps = pipeline.extractor, pipeline.extractor_maps
    if not (maps.is_given and selection.flag):
        return extractor, selection
    entries: list[CatalogEntry] = []
    in_use: set[str] = set()
    left_out: set[str] = set()
    for stream, entry in zip(selection.streams, selection.catalog["streams"], strict=True):
        names = {each.key for name in (stream.id, stream.name) for each in maps.matching(name)}
        is_asked = stream.id in asked
        (in_use if is_asked else left_out).update(names)
        entries.append({**entry, "key_properties": []} if names and not is_asked else entry)

    keyed = {each.key for each in maps.entries if _KEY in each.directives}
    if idle := keyed & (left_out - in_use):
        written = maps.config["stream_maps"]
        changed = {**written, **{name: {**written[name], _KEY: []} for name in idle}}
        extractor = replace(extractor, mapping={**extractor.mapping, "stream_maps": changed})
    return extractor, replace(selection, catalog={**selection.catalog, "streams": entries})
