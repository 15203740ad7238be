"""The state backend that Meltano's `state_backend.*` settings choose."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.storage.buckets import SCHEMES, BucketFiles
from meltano_dagster.storage.connection import Connection
from meltano_dagster.storage.database import SystemDatabase
from meltano_dagster.storage.file_store import Files, FileStore, LocalFiles
from meltano_dagster.storage.stores import DatabaseStore, StateStore

_SYSTEM_DATABASE = "systemdb"


class StateBackend:
    """Where a project keeps its state: the system database, a folder or a bucket."""

    def __init__(self, settings: Mapping[str, Any], database: SystemDatabase) -> None:
        self._settings = settings
        self._database = database
        self._uri = str(settings.get("uri") or _SYSTEM_DATABASE).strip()
        match = re.match(r"(\w+)://", self._uri)
        self._scheme = match[1].lower() if match else None
        self._files: Files | None = None

    @property
    def has_files(self) -> bool:
        """Whether it is a folder or a bucket, and not the system database."""
        return self._uri != _SYSTEM_DATABASE

    @property
    def is_shared(self) -> bool:
        """Whether hosts that reach the same system database also reach the same state."""
        return not self.has_files or self._scheme in SCHEMES

    def store(self, connection: Connection | None = None) -> StateStore:
        """Return its store. To write, give the connection whose transactions that should join."""
        return self.file_store() if self.has_files else DatabaseStore(self._database, connection)

    def file_store(self) -> FileStore:
        self._files = self._files or self._open_files()
        return FileStore(
            self._files,
            lock_timeout=float(self._settings.get("lock_timeout_seconds", 10)),
            lock_retry=max(float(self._settings.get("lock_retry_seconds", 1)), 0.01),
        )

    def close(self) -> None:
        self._files = None  # Its connections close once no thread is using it.

    def _open_files(self) -> Files:
        if self._scheme in SCHEMES:
            return BucketFiles(self._uri, self._settings)
        if self._scheme == "file":
            path = self._uri.partition("://")[2].removeprefix("localhost")
            if path.startswith("/"):
                return LocalFiles(Path("/", path.lstrip("/")))
            raise ConfigurationError(
                "`state_backend.uri` is a file URI without an absolute path.",
                "Write it as file:///path, or as file://${MELTANO_PROJECT_ROOT}/path.",
            )
        found = f"has the unknown scheme '{self._scheme}'" if self._scheme else "is not a URI"
        raise ConfigurationError(
            f"`state_backend.uri` {found}.",
            f"Use {_SYSTEM_DATABASE}, or a file://, s3://, gs:// or azure:// URI.",
        )
