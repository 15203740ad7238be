"""Runs a mapper on the Singer SDK and, if a rule raises, names that rule, as no traceback does.

Usage: python rule_probe.py EXECUTABLE ARGUMENT...

It runs in the mapper's own environment, on whatever Python that has.
"""

import json
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

MARK = "The rule that failed: "


def main(executable: str) -> None:
    # As when the mapper is started, and so that no module beside this one hides one of its own.
    folder, own = str(Path(executable).resolve().parent), str(Path(__file__).resolve().parent)
    sys.path = [folder, *(path for path in sys.path if path != own)]
    sys.argv = sys.argv[1:]
    try:
        runpy.run_path(executable, run_name="__main__")
    except BaseException as error:
        if rule := rule_behind(error):
            print(MARK + json.dumps(rule), file=sys.stderr, flush=True)
        raise


def rule_behind(error: Any) -> Any:
    """The stream and the column of the expression that the SDK was working out."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            names = frame.f_locals
            if frame.f_code.co_name == "_eval" and "property_name" in names:
                stream = getattr(names["self"], "stream_name", None) or names["self"].stream_alias
                return [str(stream), names["property_name"] or "__filter__"]
        error = error.__context__
    return None


if __name__ == "__main__":
    main(sys.argv[1])
