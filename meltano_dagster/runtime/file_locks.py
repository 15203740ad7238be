"""Taking turns at a DuckDB or SQLite file, which has room for one writer."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.processes.file_lock import take_lock
from meltano_dagster.runtime.context import RunContext

_SUFFIXES = (".db", ".duckdb", ".sqlite", ".sqlite3")


@contextmanager
def holding(context: RunContext, paths: Iterable[Path]) -> Iterator[None]:
    """Wait for each path's lock. The fixed order keeps two runs from waiting for each other."""
    # Some loaders add the suffix themselves.
    names = {path.with_suffix("") if path.suffix in _SUFFIXES else path: path for path in paths}
    with ExitStack() as stack:
        for name in sorted(names):
            stack.enter_context(_lock(context, name, f"another run to finish with {names[name]}"))
        yield


def _lock(context: RunContext, name: Path, waiting_for: str) -> AbstractContextManager[object]:
    directory = context.workspace.lock_directory
    path = directory / f"file-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.lock"
    try:
        return take_lock(path, context.waiter(waiting_for))
    except OSError as error:
        raise MeltanoDagsterError(
            f"A lock cannot be taken in {directory}: {error.strerror}.",
            "Name a folder that can be written in MELTANO_SYS_DIR_ROOT.",
        ) from None
