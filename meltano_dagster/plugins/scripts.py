"""What the first lines of a script say."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

_HEAD_BYTES = 8192
# Where a path is too long for `#!` or has spaces, pip and uv start Python from the second line.
_SHELL_LAUNCHER = "'''exec' "


def interpreter_of(script: Path) -> list[str]:
    """The words that start a script, or none if the file is not one."""
    if not script.is_file():
        return []
    with script.open("rb") as file:
        head = os.fsdecode(file.read(_HEAD_BYTES)) if file.read(2) == b"#!" else ""
    first, _, rest = head.partition("\n")
    if rest.startswith(_SHELL_LAUNCHER):
        return shlex.split(rest.partition("\n")[0].removeprefix(_SHELL_LAUNCHER))[:1]
    return first.split()
