"""`init`, and creating files in a project without touching the ones that are there."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.files import write_atomically
from meltano_dagster.project.project import PROJECT_FILE
from meltano_dagster.project.text_edit import edit_text

_PROJECT = """\
# A Meltano project. `meltano-dagster add` puts plugins here, and `meltano-dagster dev` opens it
# in Dagster. Secrets belong in .env, which git ignores.
project_id: {project_id}
send_anonymous_usage_stats: false

# Each environment has its own settings and state. Choose one with --environment.
default_environment: dev
environments:
- name: dev
- name: staging
- name: prod
"""
_IGNORED = (".meltano", ".env", ".venv")


def init(root: Path, *, force: bool = False) -> None:
    """`force` replaces meltano.yml. No other file is ever replaced."""
    if (root / PROJECT_FILE).exists() and not force:
        raise ConfigurationError(
            "There is a project here already.",
            "Choose another folder, or replace this file with --force.",
            Location(root / PROJECT_FILE),
        )
    with edit_text(root / ".gitignore") as draft:
        present = {line.strip().strip("/") for line in draft.text.splitlines()}
        if missing := [name for name in _IGNORED if name not in present]:
            if draft.text and not draft.text.endswith("\n"):
                draft.text += draft.newline
            draft.text += "".join(name + draft.newline for name in missing)
    create_output_folder(root)
    write_atomically(root / PROJECT_FILE, _PROJECT.format(project_id=uuid.uuid4()))


def create_output_folder(root: Path) -> None:
    """The Hub's file loaders and DuckDB write there by default, and not all of them create it."""
    if not (root / "output").exists():
        create_file(root, root / "output" / ".gitignore", "*\n!.gitignore\n")


def create_file(root: Path, path: Path, content: str | bytes, *, mode: int | None = None) -> bool:
    """Write a file, unless something is in its place or a link leads it out of the project."""
    if os.path.lexists(path) or not path.resolve().is_relative_to(root.resolve()):
        return False
    write_atomically(path, content, mode=mode)
    return True
