"""Telling when the files of a project, or of its dbt projects, have changed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from meltano_dagster.runtime.workspace import Workspace

_DBT_SUFFIXES = (".sql", ".yml", ".yaml", ".py", ".csv", ".md")
_NOT_DBT_SOURCE = ("target", "logs", "dbt_packages", "node_modules", "venv", "__pycache__")

Versions = dict[Path, tuple[int, int]]


@dataclass(frozen=True)
class Snapshot:
    """The size and time of each file. Two are equal while nothing has changed."""

    project: Versions
    dbt: Versions

    @classmethod
    def take(cls, workspace: Workspace, dbt_directories: Iterable[Path]) -> Snapshot:
        return cls(_versions(_project_files(workspace)), _versions(_dbt_files(dbt_directories)))


def _project_files(workspace: Workspace) -> Iterator[Path]:
    project = workspace.project
    yield from (*project.files, workspace.dotenv_path)
    for pattern in ("plugins/*/*.lock", *project.include_patterns):
        yield from project.root.glob(pattern)


def _dbt_files(directories: Iterable[Path]) -> Iterator[Path]:
    for directory in directories:
        for folder, folders, names in os.walk(directory):
            folders[:] = [f for f in folders if not f.startswith(".") and f not in _NOT_DBT_SOURCE]
            visible = (name for name in names if not name.startswith("."))
            yield from (Path(folder, name) for name in visible if name.endswith(_DBT_SUFFIXES))


def _versions(paths: Iterable[Path]) -> Versions:
    versions = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            versions[path] = (status.st_size, status.st_mtime_ns)
    return versions
