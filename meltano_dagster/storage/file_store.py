"""The store that keeps state as `<state ID>/state.json`, in a folder or a bucket."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, StorageError
from meltano_dagster.files import write_atomically
from meltano_dagster.singer.exact_json import parse_json
from meltano_dagster.storage.stores import StateStore

_STATE = "state.json"
_LOCK = "lock"
_MAX_NAME_BYTES = 255


class Files(Protocol):
    """Small files under one root, by relative names. Every fault is a StorageError."""

    label: str

    def read(self, name: str) -> bytes | None: ...

    def replace(self, name: str, content: bytes) -> None:
        """Write the file whole or not at all."""

    def create(self, name: str, content: bytes) -> bool:
        """Write the file unless it exists, in one step, and say whether we did."""

    def remove(self, name: str) -> None: ...

    def names(self) -> list[str]: ...


class FileStore(StateStore):
    """A state store with a folder for each state ID, laid out and locked as Meltano's."""

    def __init__(self, files: Files, *, lock_timeout: float, lock_retry: float) -> None:
        self.label = files.label
        self.files = files
        self._lock_timeout = lock_timeout
        self._lock_retry = lock_retry

    def check_id(self, state_id: str) -> None:
        super().check_id(state_id)
        parts = state_id.split("/")
        too_long = any(len(part.encode()) > _MAX_NAME_BYTES for part in parts)
        if too_long or {"", ".", ".."} & set(parts) or {_STATE, _LOCK} & set(parts[1:]):
            raise ConfigurationError(
                f"The state ID '{state_id}' cannot name a folder in {self.label}.",
                f"Between slashes, use names of 1 to {_MAX_NAME_BYTES} bytes other than "
                f"'.', '..', '{_LOCK}' and '{_STATE}'.",
            )

    def ids(self) -> list[str]:
        paths = (name.rpartition("/") for name in self.files.names())
        return [folder for folder, _, name in paths if folder and name == _STATE]

    @contextmanager
    def writing(self, state_id: str) -> Iterator[None]:
        """Hold Meltano's lock file, which has the time at which it was taken."""
        lock = f"{state_id}/{_LOCK}"
        first_seen: dict[bytes | None, float] = {}
        while not self.files.create(lock, str(time.time()).encode()):
            content = self.files.read(lock)
            # A lock that is unreadable, or from a clock that is ahead, must also expire.
            taken_at = first_seen.setdefault(content, time.time())
            with suppress(ValueError):
                taken_at = min(taken_at, float(content or b""))
            if time.time() - taken_at > self._lock_timeout:
                self.files.remove(lock)
            elif content is not None:
                time.sleep(self._lock_retry)
        try:
            yield
        finally:
            with suppress(StorageError):  # It expires, and must not hide how the write went.
                self.files.remove(lock)

    def delete(self, state_id: str) -> None:
        self.files.remove(f"{state_id}/{_STATE}")

    def release_after_crash(self, state_id: str) -> None:
        self.files.remove(f"{state_id}/{_LOCK}")

    def _read_halves(self, state_id: str) -> tuple[Any, Any]:
        content = self.files.read(f"{state_id}/{_STATE}")
        if content is None:
            return None, None
        document = parse_json(content)
        if not isinstance(document, dict) or not document.keys() & {"completed", "partial"}:
            raise ValueError(f"{_STATE} has neither 'completed' nor 'partial'")
        return document.get("completed"), document.get("partial")

    def _write_completed(self, state_id: str, text: str) -> None:
        document = f'{{"completed": {text}, "partial": {{}}}}'
        self.files.replace(f"{state_id}/{_STATE}", document.encode())


class LocalFiles:
    """The files of a `file://` state backend."""

    def __init__(self, root: Path) -> None:
        self.label = str(root)
        self._root = root

    def read(self, name: str) -> bytes | None:
        with self._explaining(), suppress(FileNotFoundError):
            return (self._root / name).read_bytes()
        return None

    def replace(self, name: str, content: bytes) -> None:
        with self._explaining():
            write_atomically(self._root / name, content)

    def create(self, name: str, content: bytes) -> bool:
        path = self._root / name
        with self._explaining():
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(content)
                return True
        return False

    def remove(self, name: str) -> None:
        path = self._root / name
        with self._explaining():
            path.unlink(missing_ok=True)
        with suppress(OSError):  # Only an empty folder goes.
            path.parent.rmdir()

    def names(self) -> list[str]:
        with self._explaining():
            return [str(path.relative_to(self._root)) for path in self._root.rglob("*")]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MeltanoDagsterError) as error:
            raise StorageError(
                f"The state backend {self.label} cannot be used: {error}", code="state-backend"
            ) from None
