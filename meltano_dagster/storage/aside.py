"""Progress aside as it is stored: beside its state ID, in whichever backend holds that."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import asdict

from meltano_dagster.singer.state_policy import Aside
from meltano_dagster.storage.stores import DamagedStateError, StateStore

SUFFIX = "~aside"

_KEY = "meltano_dagster"
_FORMAT = 1
_FIELDS = Aside.__struct_fields__
_LONGEST_ID_BYTES = 200


def aside_id(state_id: str) -> str:
    """The ID that progress aside is kept under. To Meltano it is one with an empty state."""
    if len(state_id.encode()) > _LONGEST_ID_BYTES:
        state_id = hashlib.sha256(state_id.encode()).hexdigest()
    return state_id + SUFFIX


def read_aside(store: StateStore, state_id: str) -> dict[str, Aside]:
    """The progress aside. What cannot be understood counts as none, so rows are read again."""
    with suppress(DamagedStateError, KeyError, TypeError, AttributeError):
        document = store.read(aside_id(state_id))[_KEY]
        if document["format"] == _FORMAT:
            # 0.2.0 had further fields, and entries with no state, for shards to signal with.
            return {
                kind: Aside(**{name: entry[name] for name in _FIELDS if name in entry})
                for kind, entry in document["aside"].items()
                if entry["state"] is not None
            }
    return {}


def write_aside(store: StateStore, state_id: str, asides: Mapping[str, Aside]) -> None:
    """Store the progress aside. The caller holds the state ID's own write lock."""
    if not asides:
        store.delete(aside_id(state_id))
        return
    document = {"format": _FORMAT, "aside": {kind: asdict(each) for kind, each in asides.items()}}
    store.write(aside_id(state_id), {"singer_state": {}, _KEY: document})
