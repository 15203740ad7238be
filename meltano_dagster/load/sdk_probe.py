"""Prints which streams of a tap on the Singer SDK are children of which, as no catalog shows that.

Usage: python sdk_probe.py EXECUTABLE

It runs in the tap's own environment, on whatever Python that has. It imports the tap's code and
looks at the classes, so it needs no config and reaches no source.
"""

import contextlib
import json
import runpy
import sys
from pathlib import Path


def main(executable: str) -> None:
    # As when the tap is started, and so that no module beside this one hides one of the tap's.
    folder, own = str(Path(executable).resolve().parent), str(Path(__file__).resolve().parent)
    sys.path = [folder, *(path for path in sys.path if path != own)]
    try:
        from singer_sdk import Stream
    except ImportError:
        print("{}")
        return

    sys.argv = [executable, "--version"]  # For a script that starts as soon as it is imported.
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
        namespace = runpy.run_path(executable)  # noqa: F841  (It keeps the classes alive.)
    parents = {}
    classes = [Stream]
    for each in classes:  # The list grows as it is walked.
        classes += each.__subclasses__()
        parent = getattr(each, "parent_stream_type", None)
        names = getattr(each, "name", None), getattr(parent, "name", None)
        if all(isinstance(name, str) for name in names):
            parents[names[0]] = names[1]
    print(json.dumps(parents))


if __name__ == "__main__":
    main(sys.argv[1])
