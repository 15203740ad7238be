"""The process that asks pipelinewise-tap-postgres which replication slot it would read."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from .requests import Service


class Server(Service):
    def __init__(self, _script: Path, config: dict[str, Any]) -> None:
        sslmode = "require" if config.get("ssl") == "true" else None
        self._config = {**config, "use_secondary": False, "sslmode": sslmode}

    def reads_shared_slot(self) -> bool:
        """Whether it would read the slot that has no `tap_id`."""
        module = importlib.import_module("tap_postgres.sync_strategies.logical_replication")
        shared = module.generate_replication_slot_name(self._config["dbname"])
        return bool(module.locate_replication_slot(self._config) == shared)
