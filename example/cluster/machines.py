"""The cluster's machines, each of which is a folder with its own copy of the project."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from meltano_dagster.dbt.invocation import PARSE_CACHE
from meltano_dagster.processes.guard import Command, Guard

_NOT_PROJECT_FILES = shutil.ignore_patterns(".meltano", ".git", ".venv", "__pycache__")
_PREPARED = ".meltano/dagster/prepared*"


@dataclass
class Machine:
    guard: Guard
    home: Path
    variables: Mapping[str, str]
    argv: Sequence[str] = ()
    process: subprocess.Popen[bytes] = field(init=False)

    @property
    def name(self) -> str:
        return self.home.name

    @property
    def log(self) -> Path:
        return self.home / "log"

    def copy_project(self, project: Path) -> Path:
        """Without its installed plugins or its state."""
        copy = self.home / "projects" / project.name
        shutil.copytree(project, copy, symlinks=True, ignore=_NOT_PROJECT_FILES)
        self.variables = {**self.variables, "MELTANO_PROJECT_ROOT": str(copy)}
        return copy

    def copy_prepared_project(self, project: Path) -> None:
        """With its stream lists and dbt manifests too, so that it gives the same definitions."""
        copy = self.copy_project(project)
        for folder in project.glob(_PREPARED):
            ignore = shutil.ignore_patterns(PARSE_CACHE)
            shutil.copytree(folder, copy / folder.relative_to(project), ignore=ignore)

    def start(self, *argv: str, log: bool = True) -> None:
        """With no arguments, start the last command again."""
        self.argv = argv or self.argv
        command = Command(self.name, self.argv, self.variables, self.home)
        with self.log.open("ab") as file:
            output = file.fileno() if log else None
            self.process = self.guard.start(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def ended(self) -> str | None:
        """How its process has ended, if it has."""
        if (code := self.process.poll()) is None:
            return None
        self.guard.release(self.process, keep_descendants=False)
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


def new_machine(guard: Guard, home: Path, shared: Mapping[str, str]) -> Machine:
    home.mkdir()
    variables = {**os.environ, **shared}
    variables.pop("MELTANO_SYS_DIR_ROOT", None)  # It would give every copy the same `.meltano`.
    return Machine(guard, home, variables)
