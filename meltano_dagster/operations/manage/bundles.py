"""`files` plugins: packages whose `bundle` folder is copied into the project."""

from __future__ import annotations

import os

from meltano_dagster.errors import InstallError, Problem
from meltano_dagster.operations.manage.new_project import create_file
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.installing import environment_of, install
from meltano_dagster.runtime.runner import Runner


def copy_bundle(runner: Runner, plugin: Plugin) -> None:
    """Install the bundle and copy those of its files that the project does not have."""
    project = runner.workspace.project
    install(runner, plugin, upgrade=True)
    environment = environment_of(runner.workspace, plugin)
    try:
        folders = environment.venv.glob("lib/*/site-packages/bundle") if environment else ()
        if not (folder := min(folders, default=None)):
            raise InstallError(
                f"The package of '{plugin.name}' installs no `bundle` folder.",
                "Check its pip_url, which cannot be editable.",
                plugin.location,
            )
        for source in sorted(folder.rglob("*")):
            name = source.relative_to(folder)
            is_packaging = "__pycache__" in name.parts or name.parts == ("__init__.py",)
            if is_packaging or source.is_symlink() or not source.is_file():
                continue
            path, content = project.root / name, source.read_bytes()
            mode = 0o755 if os.access(source, os.X_OK) else None
            if create_file(project.root, path, content, mode=mode):
                runner.inform(f"Created {name}.")
            elif not os.path.lexists(path):
                runner.warn(Problem(f"Left out {name}, which a link leads out of the project."))
            elif not path.is_file() or path.read_bytes() != content:
                runner.warn(Problem(f"Kept your {name}, which differs from the bundle's."))
    finally:
        if environment and not project.find_plugin(plugin.name, plugin.type):
            environment.remove()
