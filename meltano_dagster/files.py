"""Reading and replacing small files, with errors that name the file."""

from __future__ import annotations

import json
import os
import stat
import uuid
from pathlib import Path
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location, MeltanoDagsterError


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text, without a byte-order mark and with `\\n` for line endings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigurationError(
            "The file is not UTF-8 text.", "Save it again as UTF-8.", Location(path, line)
        ) from None
    except OSError as error:
        raise ConfigurationError(
            f"The file cannot be read: {error.strerror}.", location=Location(path)
        ) from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigurationError(
            f"The file is not valid JSON: {error.msg}.", location=Location(path, error.lineno)
        ) from None
    except RecursionError:
        raise ConfigurationError(
            "The file is nested too deeply.", location=Location(path)
        ) from None


def write_atomically(path: Path, content: str | bytes, *, mode: int | None = None) -> None:
    """Replace a file whole or not at all. Without `mode` it keeps the permissions that it had."""
    path = path.resolve()  # Write through a symbolic link rather than over it.
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if mode is None and path.exists():
            mode = stat.S_IMODE(path.stat().st_mode)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(aside, flags, 0o666 if mode is None else mode), "wb") as file:
            try:
                if mode is not None:
                    os.fchmod(file.fileno(), mode)
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
                aside.replace(path)
            finally:
                aside.unlink(missing_ok=True)
    except OSError as error:
        raise MeltanoDagsterError(
            f"The file cannot be written: {error.strerror}.",
            "It is as it was before. Check its folder's permissions, and the room on its disk.",
            Location(path),
        ) from None
