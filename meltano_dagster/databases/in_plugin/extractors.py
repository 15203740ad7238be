"""The process in an extractor's environment."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import changes, slots
from .bulk import reader
from .requests import Service
from .tap import Tap


class Server(Service):
    """A request names a function that takes the tap, and then the request's arguments."""

    def __init__(self, _script: Path, config: dict[str, Any]) -> None:
        self._tap = Tap(config)

    def answer(self, request: str, arguments: Sequence[Any]) -> Any:
        owner = next(each for each in (Tap, reader, slots, changes) if hasattr(each, request))
        return getattr(owner, request)(self._tap, *arguments)

    def release(self) -> None:
        self._tap.release()
