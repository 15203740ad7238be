"""The log of each run, `elt.log`: where it lies, writing it, and removing old ones."""

from __future__ import annotations

import datetime as dt
import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from meltano_dagster.masking.escapes import plain
from meltano_dagster.runtime.events import Event, Notice, Output

_LONGEST_NAME_BYTES = 200
_OUR_FIRST_LINE = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]{12}\+00:00 .* \| ")
_MANY_LOGS = 500
_SECONDS_BETWEEN_LONG_SWEEPS = 24 * 60 * 60


def logs_directory(system_directory: Path) -> Path:
    return system_directory / "logs" / "elt"


def log_path(system_directory: Path, state_id: str, run_id: str) -> Path:
    return logs_directory(system_directory) / folder_name(state_id) / run_id / "elt.log"


def logs_of_run(system_directory: Path, run_id: str) -> list[Path]:
    """The logs of a run's pairs and commands, in the order in which they ended."""
    paths = logs_directory(system_directory).glob(f"*/{run_id}/elt.log")
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns)


def remove_logs_before(system_directory: Path, cutoff: dt.datetime) -> None:
    """Remove the logs that we last wrote to before then. Meltano's lie among them, and stay."""
    stamp = system_directory / "logs" / ".swept"
    with suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < _SECONDS_BETWEEN_LONG_SWEEPS:
            return
    paths = list(logs_directory(system_directory).glob("*/*/elt.log"))
    for path in paths:
        with suppress(OSError):  # Another run may be sweeping too.
            if path.stat().st_mtime < cutoff.timestamp() and _is_ours(path):
                path.unlink()
                path.parent.rmdir()
                path.parent.parent.rmdir()
    if len(paths) > _MANY_LOGS:  # Then not every run should pay for looking at them.
        with suppress(OSError):
            stamp.touch()


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _OUR_FIRST_LINE.match(file.read(1000)) is not None


def folder_name(text: str) -> str:
    """The user's text as one step of a path."""
    name = text.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    if len(os.fsencode(name)) > _LONGEST_NAME_BYTES:
        return f"{name[:40]}-{hashlib.sha256(os.fsencode(text)).hexdigest()}"
    return name.replace(".", "%2E") if name in (".", "..") else name


def prefixed(prefix: str, text: str) -> str:
    """Put a prefix before each line of a text, and end it with a newline."""
    return prefix + text.removesuffix("\n").replace("\n", f"\n{prefix}") + "\n"


class RunLog:
    """One run's elt.log. If it cannot be written it is given up on, as the load matters more."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: TextIO | None = None
        self._has_failed = False

    def write(self, event: Event) -> str | None:
        """Return the cause the first time that writing fails."""
        if self._has_failed or not isinstance(event, Output | Notice):
            return None
        source = event.plugin if isinstance(event, Output) else event.level
        text = event.text if isinstance(event, Output) else str(event)
        now = dt.datetime.now(dt.timezone.utc).isoformat(timespec="milliseconds")
        try:
            file = self._file = self._file or self._open()
            file.write(prefixed(f"{now} {source} | ", plain(text)))
            file.flush()
        except OSError as error:
            self._has_failed = True
            return f"The log {self.path} cannot be written: {error.strerror}."
        return None

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()

    def _open(self) -> TextIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Plugins log records too, so it is as private as the data.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        return os.fdopen(descriptor, "a", encoding="utf-8", errors="replace")
