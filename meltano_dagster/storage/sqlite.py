"""The system database on SQLite, with `flock` for locks that die with their process."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, ClassVar

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.storage.connection import BUSY_SECONDS, Connection, Row

# SQLite's words for a full or read-only disk. Python gives its error codes only from 3.11 on.
_UNWRITABLE = re.compile("disk is full|disk I/O error|readonly database|unable to open")


def sqlite_path(uri: str) -> Path:
    match = re.fullmatch(r"[^:]+:///(.+?)(\?[^/]*)?", uri)
    if not match or match[1] == ":memory:":
        raise ConfigurationError(
            "`database_uri` names no SQLite file, so state could not be kept.",
            "Write it as sqlite:////absolute/path/meltano.db.",
        )
    if re.search("[?&]uri=", match[2] or ""):  # We would start a new database, named "file:...".
        raise ConfigurationError(
            "`database_uri` has the `uri` option of SQLite, which is not supported.",
            "Write it as sqlite:////absolute/path/meltano.db.",
        )
    return Path(match[1])


class SqliteConnection(Connection):
    """A connection to a SQLite file, whose locks are files in `lock_directory`."""

    BEGIN = "BEGIN IMMEDIATE"
    LIST_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"
    LIST_INDEXES = "SELECT name FROM sqlite_master WHERE type = 'index' AND tbl_name = 'runs'"
    MAY_INDEX = "SELECT 1"
    COLUMN_TYPES: ClassVar[Mapping[str, str]] = {
        "serial": "INTEGER",
        "time": "DATETIME",
        "uuid": "CHAR(32)",
        "bytes": "BLOB",
    }
    SECONDS_TO_RETURN = 0

    def __init__(self, path: Path, lock_directory: Path) -> None:
        self.label = f"The system database {path}"
        self._lock_directory = lock_directory
        self._sign_of_life: BinaryIO | None = None
        self._held = ExitStack()
        with self._explaining():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._sqlite = sqlite3.connect(
                path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )

    def execute(self, statement: str, *parameters: object) -> list[Row]:
        with self._explaining():
            return self._sqlite.execute(statement, parameters).fetchall()

    def close(self) -> None:
        self._held.close()
        if self._sign_of_life:
            self._sign_of_life.close()
        self._sqlite.close()

    def prepare_new_database(self) -> None:
        self.execute("PRAGMA journal_mode=WAL")

    def reconnect_if_broken(self) -> bool:
        return False  # A connection to a file does not break.

    @contextmanager
    def mutex(self, name: str) -> Iterator[None]:
        path = self._lock_path(name)
        deadline = time.monotonic() + BUSY_SECONDS
        with self._explaining():
            while (file := self._lock(path)) is None:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process has held {path} for {BUSY_SECONDS} s")
                time.sleep(0.005)
        with file:
            try:
                yield
            finally:
                _remove(path)

    def try_to_hold(self, name: str) -> bool:
        path = self._lock_path(name)
        with self._explaining():
            file = self._lock(path)
        if file:
            self._held.enter_context(file)
            self._held.callback(_remove, path)
        return file is not None

    def show_alive(self, token: str) -> None:
        with self._explaining():
            self._sign_of_life = self._sign_of_life or self._open(self._lock_path(token))
            fcntl.flock(self._sign_of_life, fcntl.LOCK_EX)

    def is_alive(self, token: str) -> bool | None:
        with self._explaining():
            try:
                with self._lock_path(token).open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except FileNotFoundError:
                return None  # The holder has another lock directory: the dead leave their file.
            return False

    def forget(self, token: str) -> None:
        _remove(self._lock_path(token))

    def _lock_path(self, name: str) -> Path:
        return self._lock_directory / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.lock"

    def _open(self, path: Path) -> BinaryIO:
        self._lock_directory.mkdir(parents=True, exist_ok=True)
        return path.open("ab")

    def _lock(self, path: Path) -> BinaryIO | None:
        file = self._open(path)
        with ExitStack() as unless_locked, suppress(BlockingIOError, FileNotFoundError):
            unless_locked.enter_context(file)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since we opened it.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                unless_locked.pop_all()
                return file
        return None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StorageError(
                f"{self.label} cannot be used: {error}.",
                "Check that it and its folder can be written, and that their disk has room."
                if isinstance(error, OSError) or _UNWRITABLE.search(str(error))
                else None,
            ) from None


def _remove(path: Path) -> None:
    with suppress(OSError):  # A lock file that stays behind holds nothing.
        path.unlink()
