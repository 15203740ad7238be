"""The requests that the process in an extractor's environment answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import changes, slots
from .bulk import reader
from .requests import Service
from .tap import Tap

# Each takes the tap and then the request's arguments, and is asked for by its name.
REQUESTS: list[Callable[..., Any]] = [
    Tap.server_version,
    Tap.discover,
    Tap.sync,
    reader.small_tables,
    reader.layout_if_large,
    reader.choose_sample,
    reader.write_sample,
    reader.read_bulk,
    reader.read_all,
    reader.write_messages,
    reader.next_file,
    slots.slot_status,
    slots.end_of_log,
    slots.logged_tables,
    slots.create_slot,
    slots.copy_slot,
    slots.unused_slots,
    slots.drop_slots,
    slots.drop_slot,
    slots.has_changes,
    slots.advance_slot,
    changes.current_values,
    changes.values_of_texts,
]


class Server(Service):
    def __init__(self, _script: Path, config: dict[str, Any]) -> None:
        self._tap = Tap(config)
        self._requests = {request.__name__: request for request in REQUESTS}

    def answer(self, request: str, arguments: Sequence[Any]) -> Any:
        return self._requests[request](self._tap, *arguments)

    def release(self) -> None:
        self._tap.release()
