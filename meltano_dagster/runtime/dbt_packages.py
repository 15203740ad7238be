"""Whether the packages in a dbt project are those that it declares, so `deps` can be left out."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

from meltano_dagster.dbt.fingerprints import packages_fingerprint
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.files import write_atomically
from meltano_dagster.runtime.dbt_paths import DbtPaths

_MARKER = ".meltano-dagster-packages"


@dataclass(frozen=True)
class DbtPackages:
    paths: DbtPaths

    def are_current(self) -> bool:
        if (wanted := self._description()) is None:
            return True
        try:
            return (self.paths.packages / _MARKER).read_text() == wanted
        except OSError:
            return False

    def mark_as_current(self) -> None:
        if description := self._description():
            with suppress(MeltanoDagsterError):
                write_atomically(self.paths.packages / _MARKER, description)

    def installed(self) -> list[str]:
        """A local package is a link, which in a copy of the project still leads to the original."""
        folders = sorted(path for path in self.paths.packages.glob("*") if path.is_dir())
        return [os.path.relpath(folder.resolve(), self.paths.project) for folder in folders]

    def _description(self) -> str | None:
        """What is declared and what is there."""
        declared = packages_fingerprint(self.paths.project, self.paths.variables)
        return declared and "\n".join([declared, *self.installed(), ""])
