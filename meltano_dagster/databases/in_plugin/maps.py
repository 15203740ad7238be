"""What a plugin's own copy of the Singer SDK makes of a stream by its `stream_maps`."""

from __future__ import annotations

import importlib
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .requests import serve


class MapsServer:
    def __init__(self, config: str) -> None:
        sdk = importlib.import_module("singer_sdk.mapper")
        self._mapper = sdk.PluginMapper(json.loads(Path(config).read_bytes()), logging.getLogger())

    def greeting(self) -> bool:
        return True

    def answer(self, _request: str, arguments: Sequence[Any]) -> list[tuple[str, Any]]:
        """The name and the schema of each stream that one becomes."""
        stream, schema = arguments
        self._mapper.register_raw_stream_schema(stream, schema, None)
        return [
            (str(each.stream_alias), each.transformed_schema)
            for each in self._mapper.stream_maps.pop(stream)
            if type(each).__name__ != "RemoveRecordTransform"
        ]

    def release(self) -> None:
        """It holds nothing."""


def main() -> None:
    """Usage: SCRIPT CONFIG."""
    _, config = sys.argv[1:]
    serve(lambda: MapsServer(config))
