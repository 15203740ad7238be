"""The elt.log of each run."""

from __future__ import annotations

import datetime as dt
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from meltano_dagster.masking.escapes import plain
from meltano_dagster.runtime.events import Event, Notice, Output

_LONGEST_NAME_BYTES = 200


def logs_directory(system_directory: Path) -> Path:
    return system_directory / "logs" / "elt"


def log_path(system_directory: Path, state_id: str, run_id: str) -> Path:
    return logs_directory(system_directory) / folder_name(state_id) / run_id / "elt.log"


def logs_of_run(system_directory: Path, run_id: str) -> list[Path]:
    """One for each of its pairs and commands, in the order in which they ended."""
    paths = logs_directory(system_directory).glob(f"*/{run_id}/elt.log")
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns)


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
    """A log that cannot be written is given up on, since the load matters more."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: TextIO | None = None
        self._has_failed = False

    def write(self, event: Event) -> str | None:
        """Return the cause the first time that writing fails."""
        if self._has_failed or not isinstance(event, Output | Notice):
            return None
        source = event.plugin if isinstance(event, Output) else event.level
        now = dt.datetime.now(dt.timezone.utc).isoformat(timespec="milliseconds")
        try:
            file = self._file = self._file or self._open()
            file.write(prefixed(f"{now} {source} | ", plain(event.text)))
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
