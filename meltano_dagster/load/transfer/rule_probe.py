"""Runs a plugin on the Singer SDK, and says when a rule raises, before anything can log the error.

Usage: python rule_probe.py EXECUTABLE ARGUMENT...

It runs in the plugin's own environment, on whatever Python that has.
"""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

MARK = "rule_probe: "
"""It is followed by the stream, the rule and the type of error, or by null if none can be seen."""


def main(executable: str) -> None:
    # As when the plugin is started, and so that no module beside this one hides one of its own.
    folder, own = str(Path(executable).resolve().parent), str(Path(__file__).resolve().parent)
    sys.path = [folder, *(path for path in sys.path if path != own)]
    sys.argv = sys.argv[1:]
    try:
        watch_rules()
    except (ImportError, AttributeError):
        say(None)
    runpy.run_path(executable, run_name="__main__")


def watch_rules() -> None:
    map_class = importlib.import_module("singer_sdk.mapper").CustomStreamMap
    evaluate = map_class._eval

    def watched(stream_map: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return evaluate(stream_map, *arguments, **options)
        except Exception as error:
            stream = getattr(stream_map, "stream_name", None) or stream_map.stream_alias
            say([str(stream), options.get("property_name") or "__filter__", type(error).__name__])
            raise

    map_class._eval = watched


def say(failure: Any) -> None:
    os.write(2, f"{MARK}{json.dumps(failure)}\n".encode())


if __name__ == "__main__":
    main(sys.argv[1])
