"""The `state` commands that take what is remembered of a state ID along with its state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.stored.contract import copy_baselines
from meltano_dagster.load.stored.memory import MEMORIES, LoadMemory, forget, recall, remember
from meltano_dagster.runtime.results import move_results
from meltano_dagster.runtime.workspace import Workspace

_KEY = "meltano_dagster"


class _Exported(msgspec.Struct):
    """What an export has beside a state. Meltano passes over it."""

    format: int
    memory: dict[str, Any]


def copy_state(workspace: Workspace, old: str, new: str) -> None:
    workspace.storage.states.copy(old, new)
    _copy_memory(workspace, old, new)


def move_state(workspace: Workspace, old: str, new: str) -> None:
    workspace.storage.states.move(old, new)
    _copy_memory(workspace, old, new)
    forget(workspace.storage.ledger, old)
    move_results(workspace.storage, old, new)


def void_receipt(workspace: Workspace, state_id: str) -> None:
    """Forget how a state was made, once a user has put another in its place."""

    def voided(memory: LoadMemory) -> LoadMemory:
        return msgspec.structs.replace(memory, settings=None, limits={}, readings={})

    if recall(workspace.storage.ledger, state_id) != LoadMemory():
        remember(workspace.storage.ledger, state_id, voided)


def clear_states(workspace: Workspace, state_id: str | None) -> Iterator[str]:
    """Clear one state or, with no ID, all. What is accepted of a source stays, as do its blocks."""
    storage = workspace.storage
    for each in [state_id] if state_id else storage.states.ids(with_aside=True):
        storage.states.clear(each)
        yield each
    forget(storage.ledger, state_id)


def export_states(workspace: Workspace) -> dict[str, Any]:
    export = workspace.storage.states.export()
    for state_id, entry in export.items():
        memory = recall(workspace.storage.ledger, state_id)
        if memory != LoadMemory():
            entry[_KEY] = {"format": MEMORIES.format, "memory": msgspec.to_builtins(memory)}
    return export


def import_states(workspace: Workspace, export: Any) -> Iterator[str]:
    """Store each state of an export, and yield its ID. If any part is faulty, none is stored."""
    entries = export if isinstance(export, dict) else {}
    memories = {
        state_id: _memory_in(entry[_KEY], state_id)
        for state_id, entry in entries.items()
        if isinstance(entry, dict) and _KEY in entry
    }
    for state_id in workspace.storage.states.import_(export):
        if state_id in memories:
            _put(workspace, state_id, memories[state_id])
        else:
            void_receipt(workspace, state_id)
        yield state_id


def _memory_in(notes: Any, state_id: str) -> LoadMemory:
    try:
        exported = msgspec.convert(notes, _Exported)
        if exported.format == MEMORIES.format:
            return msgspec.convert(exported.memory, LoadMemory)
    except ValueError as error:
        message = f"The '{_KEY}' beside the state of '{state_id}' is not valid: {error}."
        raise ConfigurationError(message, "Give what `state export` prints.") from None
    message = f"The state of '{state_id}' was exported by a later release."
    raise ConfigurationError(message, "Upgrade meltano-dagster.")


def _copy_memory(workspace: Workspace, old: str, new: str) -> None:
    _put(workspace, new, recall(workspace.storage.ledger, old))
    copy_baselines(workspace, old, new)


def _put(workspace: Workspace, state_id: str, memory: LoadMemory) -> None:
    remember(workspace.storage.ledger, state_id, lambda _: memory)
