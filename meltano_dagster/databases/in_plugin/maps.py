"""What a plugin's own copy of the Singer SDK makes of a stream by its `stream_maps`."""

from __future__ import annotations

import importlib
import logging
from pathlib import Path
from typing import Any

from .requests import Service


class Server(Service):
    def __init__(self, _script: Path, config: dict[str, Any]) -> None:
        sdk = importlib.import_module("singer_sdk.mapper")
        self._mapper = sdk.PluginMapper(config, logging.getLogger())

    def mapped(self, stream: str, schema: Any) -> list[tuple[str, Any]]:
        """The name and the schema of each stream that one becomes."""
        self._mapper.register_raw_stream_schema(stream, schema, None)
        return [
            (str(each.stream_alias), each.transformed_schema)
            for each in self._mapper.stream_maps.pop(stream)
            if type(each).__name__ != "RemoveRecordTransform"
        ]
