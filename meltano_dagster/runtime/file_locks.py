"""Taking turns at a DuckDB or SQLite file, which has room for one writer."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
    directory = context.workspace.lock_directory
    with ExitStack() as stack:
        for name in sorted(names):
            path = directory / f"file-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.lock"
            wait = context.waiter(f"another run to finish with {names[name]}")
            try:
                stack.enter_context(take_lock(path, wait))
            except OSError as error:
                raise cannot_lock(directory, error) from None
        yield


def cannot_lock(directory: Path, error: OSError) -> MeltanoDagsterError:
    return MeltanoDagsterError(
        f"A lock cannot be taken in {directory}: {error.strerror}.",
        "Name a folder that can be written in MELTANO_SYS_DIR_ROOT.",
    )
