"""Editing a project's text file: one editor at a time, with no lock file left behind."""

from __future__ import annotations

import codecs
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct

from meltano_dagster.errors import Location, MeltanoDagsterError
from meltano_dagster.files import read_text, write_atomically

_held: set[tuple[int, Path]] = set()


class Draft(Struct):
    """A file's text with its own line endings. Assign to `text` to change the file."""

    text: str

    @property
    def newline(self) -> str:
        return "\r\n" if self.text.partition("\n")[0].endswith("\r") else "\n"


@contextmanager
def edit_text(path: Path, *, mode: int | None = None) -> Iterator[Draft]:
    """Lend a file's text, empty if it is missing, and save it on a clean exit if it changed."""
    with _locked(path.resolve().parent):
        original = _content(path)
        draft = Draft(original.decode("utf-8-sig"))
        yield draft
        mark = codecs.BOM_UTF8 if original.startswith(codecs.BOM_UTF8) else b""
        edited = mark + draft.text.encode()
        if edited == original:
            return
        if _content(path) != original:
            raise MeltanoDagsterError(
                "The file was changed by something else during the edit.",
                "That change was kept and this one was not made. Try again.",
                Location(path),
            )
        write_atomically(path, edited, mode=mode)


def _content(path: Path) -> bytes:
    if not path.exists():
        return b""
    read_text(path)  # For its errors, which name the file and the line.
    return path.read_bytes()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder, since a file that is replaced or still missing cannot carry a lock."""
    holder = (threading.get_ident(), folder)
    with ExitStack() as stack:
        if holder not in _held:  # One thread may edit meltano.yml and .env together.
            try:
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                raise MeltanoDagsterError(
                    f"The folder cannot be edited: {error.strerror}.", location=Location(folder)
                ) from None
            _held.add(holder)
            stack.callback(_held.remove, holder)
        yield
