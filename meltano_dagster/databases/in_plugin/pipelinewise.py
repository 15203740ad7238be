"""The process that asks pipelinewise-tap-postgres which replication slot it would read."""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .requests import serve


class SlotFinder:
    """Its greeting is its only answer: whether that is the slot which has no `tap_id`."""

    def __init__(self, config: dict[str, Any]) -> None:
        sslmode = "require" if config.get("ssl") == "true" else None
        self._config = {**config, "use_secondary": False, "sslmode": sslmode}

    def greeting(self) -> bool:
        module = importlib.import_module("tap_postgres.sync_strategies.logical_replication")
        shared = module.generate_replication_slot_name(self._config["dbname"])
        return bool(module.locate_replication_slot(self._config) == shared)

    def answer(self, request: str, arguments: Sequence[Any]) -> None:
        return

    def release(self) -> None:
        return


def main() -> None:
    """Usage: SCRIPT CONFIG."""
    _, config = sys.argv[1:]
    serve(lambda: SlotFinder(json.loads(Path(config).read_bytes())))
