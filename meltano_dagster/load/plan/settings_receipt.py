"""The receipt of settings: digests of those that a load runs with, and of its destination."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.stored.memory import SettingsReceipt
from meltano_dagster.masking.secrets import HIDDEN, hide_url_secrets, redact
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.lookback import parse_time

_MAPPING = "the mapping"


def receipt_of(pipeline: Pipeline) -> SettingsReceipt:
    extractor, root = pipeline.extractor, str(pipeline.project.root)

    def digests(config: Mapping[str, Any]) -> dict[str, str]:
        return {name: digest_of(value, root) for name, value in config.items()}

    source, loader = _public(extractor), _public(pipeline.loader)
    start_date = start_date_of(extractor)
    if start_date:
        del source["start_date"]
    for mapping, mapper in zip(pipeline.pair.mappings, pipeline.mappers, strict=True):
        written = redact(dict(mapper.mapping), whole=False)
        source[f"{_MAPPING} '{mapping.name}'"] = {**_public(mapper), **written}
    if maps := loader.get("stream_maps"):
        source["the loader's stream_maps"] = maps
    # Any setting of a loader that we do not know may name another place.
    place = digest_of(pipeline.destination.location or loader, root)
    return SettingsReceipt(digests(source), place, start_date, digests(loader))


def has_mappings(receipt: SettingsReceipt) -> bool:
    return any(name.startswith(_MAPPING) for name in receipt.source)


def start_date_of(extractor: ResolvedPlugin) -> str | None:
    """Its `start_date`, if that is a time which can be compared with another."""
    text = str(_public(extractor).get("start_date"))
    return text if parse_time(text) else None


def digest_of(value: Any, root: str = "") -> str:
    """A digest that depends neither on the order of keys nor on where the project's folder is."""
    text = json.dumps(json.loads(json.dumps(value, default=str)), sort_keys=True)
    return hashlib.sha256(text.replace(root, "").encode()).hexdigest()[:12]


def _public(plugin: ResolvedPlugin) -> dict[str, Any]:
    """A plugin's config without its secrets. A secret URL still says where it leads."""
    config, public = plugin.config(), {}
    for name, value in plugin.settings.config(safe=True).items():
        if value != HIDDEN:
            public[name] = value
        elif "://" in str(config.get(name)):
            public[name] = hide_url_secrets(str(config[name]))
    return public
