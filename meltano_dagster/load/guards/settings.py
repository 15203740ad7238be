"""The receipt of settings: a state holds only for the settings that it was made with.

When they change, the state is kept aside as it was, with what is remembered of it. If they come
back, so does that state, and a run with other settings in between has made nothing skip rows.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.stored.memory import LoadMemory, SettingsReceipt
from meltano_dagster.masking.secrets import HIDDEN, hide_url_secrets, redact
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.lookback import parse_time
from meltano_dagster.singer.state import Positions, State, StateLayout
from meltano_dagster.singer.state_policy import Aside, StoredState

KEPT_FOR_SECONDS = 3 * 24 * 60 * 60

_MOST_KEPT = 20
_OF_THE_STATE = ("settings", "limits", "readings", "streams")
"""The fields of a memory that are true of one state, and so go aside and come back with it."""


class _Earlier(msgspec.Struct):
    """What is kept beside a state that other settings have taken over."""

    settings: SettingsReceipt
    memory: LoadMemory
    left_at: float


@dataclass(frozen=True)
class Turn:
    """A state ID as a run finds it, once its settings have been taken into account."""

    stored: StoredState
    memory: LoadMemory
    restored: str | None = None
    """The kind of the progress aside that has become the state."""
    changed: tuple[str, ...] = ()
    """The settings and mappings that differ from those which made the state."""

    def except_for(self, streams: Collection[str], state: State, memory: LoadMemory) -> Turn:
        """The same, but these streams go on from a later state, as a slot cannot be read again."""
        layout = StateLayout({stream: stream for stream in streams})
        restored, later = layout.split(self.stored.state), layout.split(state)
        own = {path: mark for path, mark in later.bookmarks.items() if layout.owner(path)}
        merged = Positions({**restored.bookmarks, **own}, restored.rest).joined()
        limits = {name: each for name, each in memory.limits.items() if name in streams}
        remembered = replace(self.memory, limits=self.memory.limits | limits)
        return Turn(StoredState(merged, self.stored.aside), remembered, self.restored)

    def settled(self, stored: StoredState) -> StoredState:
        """What to store once the memory is saved. Until then a restored state stays aside too."""
        asides = {kind: each for kind, each in stored.aside.items() if kind != self.restored}
        return StoredState(stored.state, asides)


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
        source[f"the mapping '{mapping.name}'"] = {**_public(mapper), **written}
    if maps := loader.get("stream_maps"):
        source["the loader's stream_maps"] = maps
    # Any setting of a loader that we do not know may name another place.
    place = digest_of(pipeline.destination.location or loader, root)
    return SettingsReceipt(digests(source), place, start_date, digests(loader))


def start_date_of(extractor: ResolvedPlugin) -> str | None:
    """Its `start_date`, if that is a time which can be compared with another."""
    text = str(_public(extractor).get("start_date"))
    return text if parse_time(text) else None


def digest_of(value: Any, root: str = "") -> str:
    """A digest that depends neither on the order of keys nor on where the project's folder is."""
    text = json.dumps(json.loads(json.dumps(value, default=str)), sort_keys=True)
    return hashlib.sha256(text.replace(root, "").encode()).hexdigest()[:12]


def turn_to(
    settings: SettingsReceipt, stored: StoredState, memory: LoadMemory, *, now: float, run_id: str
) -> Turn:
    """Keep the state aside if other settings made it, and bring back one that these made."""
    last, asides, kept = memory.settings, dict(stored.aside), _kept(stored)
    restored = _to_restore(settings, last, kept)
    if last and _kind(last) != _kind(settings) and _kind(last) not in kept:
        left = LoadMemory(**{name: getattr(memory, name) for name in _OF_THE_STATE})
        kept[_kind(last)] = earlier = _Earlier(last, left, now)
        asides[_kind(last)] = Aside(
            "earlier settings", [], stored.state, None, run_id, last.place, _plain(earlier)
        )

    recent = [kind for kind, each in kept.items() if now - each.left_at < KEPT_FOR_SECONDS]
    for kind in kept.keys() - {*recent[-_MOST_KEPT:], restored}:
        del asides[kind]

    if restored is None:
        changed = _changed(last, settings) if last else ()
        return Turn(
            StoredState(stored.state, asides), replace(memory, settings=settings), None, changed
        )
    # What subsets have kept aside since then was read under the other settings.
    asides = {kind: aside for kind, aside in asides.items() if aside.base is None}
    memory = with_state_of(kept[restored].memory, memory)
    state = asides[restored].state
    return Turn(StoredState(state, asides), replace(memory, settings=settings), restored)


def with_state_of(earlier: LoadMemory, memory: LoadMemory) -> LoadMemory:
    """A memory with all that another says of its state."""
    return replace(memory, **{name: getattr(earlier, name) for name in _OF_THE_STATE})


def after_meltano(stored: StoredState, memory: LoadMemory) -> tuple[StoredState, LoadMemory]:
    """Both after a run of Meltano's, whose filters are unknown. It outdates earlier states."""
    asides = {kind: aside for kind, aside in stored.aside.items() if not aside.earlier}
    return StoredState(stored.state, asides), replace(memory, limits={})


def _to_restore(
    settings: SettingsReceipt, last: SettingsReceipt | None, kept: Mapping[str, _Earlier]
) -> str | None:
    if _kind(settings) in kept:
        return _kind(settings)
    if last and _covers(last, settings):
        return None
    return next(
        (kind for kind in reversed(list(kept)) if _covers(kept[kind].settings, settings)), None
    )


def _covers(earlier: SettingsReceipt, settings: SettingsReceipt) -> bool:
    """Whether the settings are the earlier ones, but for a start date that may have moved on."""
    if (earlier.source, earlier.place) != (settings.source, settings.place):
        return False
    old, new = (parse_time(each.start_date or "") for each in (earlier, settings))
    return old is None or (new is not None and new >= old)


def _changed(last: SettingsReceipt, settings: SettingsReceipt) -> tuple[str, ...]:
    old, new = ({**each.source, "start_date": each.start_date} for each in (last, settings))
    return tuple(name for name in {**old, **new} if old.get(name) != new.get(name))


def _kind(settings: SettingsReceipt) -> str:
    return digest_of([settings.source, settings.place, settings.start_date])


def _kept(stored: StoredState) -> dict[str, _Earlier]:
    kept = {}
    for kind, aside in stored.aside.items():
        with suppress(msgspec.ValidationError):  # As for all progress aside of another sort.
            kept[kind] = msgspec.convert(aside.earlier, _Earlier)
    return kept


def _plain(earlier: _Earlier) -> Any:
    return msgspec.json.decode(msgspec.json.encode(earlier))


def _public(plugin: ResolvedPlugin) -> dict[str, Any]:
    """A plugin's config without its secrets. A secret URL still says where it leads."""
    config, public = plugin.config(), {}
    for name, value in plugin.settings.config(safe=True).items():
        if value != HIDDEN:
            public[name] = value
        elif "://" in str(config.get(name)):
            public[name] = hide_url_secrets(str(config[name]))
    return public
