"""Prints each stream of a tap on the Singer SDK with its parents, which its catalog leaves out.

Usage: python sdk_probe.py EXECUTABLE --config FILE --discover

It runs in the tap's own environment, on whatever Python that has. It lets the tap discover, and
looks at the streams that it made on the way, since their classes may be made or named only then.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any


def main(executable: str) -> None:
    # As when the tap is started, and so that no module beside this one hides one of the tap's.
    folder, own = str(Path(executable).resolve().parent), str(Path(__file__).resolve().parent)
    sys.path = [folder, *(path for path in sys.path if path != own)]
    try:
        from singer_sdk import Stream
    except ImportError:
        print("{}")
        return

    streams, initialize = [], Stream.__init__

    def noting(stream: Any, *arguments: Any, **options: Any) -> None:
        initialize(stream, *arguments, **options)
        streams.append(stream)

    Stream.__init__ = noting
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The catalog.
        sys.argv = sys.argv[1:]
        try:
            runpy.run_path(executable, run_name="__main__")
        except SystemExit as end:
            if end.code:  # It may have made a child, and not yet its parent.
                raise
        json.dump(parents_of(streams), output)


def parents_of(streams: Any) -> Any:
    parents: Any = {stream.tap_stream_id: set() for stream in streams}
    by_class: Any = {}
    for stream in streams:
        by_class.setdefault(type(stream), []).append(stream.tap_stream_id)
    for stream in streams:
        parents[stream.tap_stream_id].update(by_class.get(stream.parent_stream_type, ()))
        for child in stream.child_streams:
            parents.setdefault(child.tap_stream_id, set()).add(stream.tap_stream_id)
    return {name: sorted(each) for name, each in parents.items()}


if __name__ == "__main__":
    main(sys.argv[1])
