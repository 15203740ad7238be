"""The dbt project that a newly added dbt plugin starts with."""

from __future__ import annotations

import re
from pathlib import Path

from meltano_dagster.errors import Problem
from meltano_dagster.operations.manage.dbt_profiles import profiles_text
from meltano_dagster.operations.manage.new_project import create_file, create_output_folder
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.yaml_read import read_yaml
from meltano_dagster.runtime.dbt import Dbt
from meltano_dagster.runtime.runner import Runner

_PROFILE = "meltano"
# The Hub's `dbt` transformer selects models by this project's name.
_PROJECT = f"""\
name: my_meltano_project
version: '1.0'
config-version: 2
profile: {_PROFILE}

# `dbt clean` refuses Meltano's target path, which lies outside this folder.
clean-targets: [dbt_packages]
"""
_FLAGS = "\nflags:\n  send_anonymous_usage_stats: false\n"
_PIN_BEFORE_FLAGS = re.compile(r"\bdbt-core[~=]=1\.[0-7]\.")
_OUTDATED_PIN = re.compile(r"(\bdbt-[a-z]+)~=1\.[0-3]\.\d+")
_IGNORED = "target/\ndbt_packages/\nlogs/\n.user.yml\n"


def is_replaced_bundle(required: DefinitionName) -> bool:
    """Meltano's own bundles for dbt need a git host, and are written for versions long gone."""
    is_of_meltano = required.type is PluginType.FILES and required.variant == "meltano"
    return is_of_meltano and re.fullmatch(r"files-dbt(-\w+)?", required.name) is not None


def with_working_dbt(pip_url: str) -> str:
    """The Hub pins its transformers to dbt 1.2 and 1.3, which predate Python 3.11.

    From 1.12 on, installing dbt downloads a program from outside the package index.
    """
    return re.sub(r"\bdbt-core(?!\S)", "dbt-core<1.12", _OUTDATED_PIN.sub(r"\1", pip_url))


def create_dbt_project(runner: Runner, plugin: Plugin) -> None:
    """Write what is missing for dbt to run. A dbt project that is there gains only a profile."""
    root = runner.workspace.project.root
    dbt = Dbt(runner, runner.workspace.resolver.plugin(plugin))
    folder = dbt.project_directory
    if folder == runner.workspace.cwd:  # The plugin names no folder.
        return
    files: dict[Path, str] = {}
    profile = _PROFILE
    if (project_file := folder / "dbt_project.yml").exists():
        document = read_yaml(project_file)
        profile = str((isinstance(document, dict) and document.get("profile")) or profile)
    else:
        has_flags = not _PIN_BEFORE_FLAGS.search(plugin.pip_url or "")
        files[project_file] = _PROJECT + _FLAGS * has_flags
        files[folder / "models" / ".gitkeep"] = ""
        files[folder / ".gitignore"] = _IGNORED
    profiles = dbt.paths.profiles / "profiles.yml"
    if text := profiles_text(plugin, profile):
        files[profiles] = text
        if "type: duckdb" in text:
            create_output_folder(root)
    elif not profiles.exists():
        runner.warn(Problem(f"The adapter of the {plugin} is not known.", f"Write {profiles}."))
    for path, content in files.items():
        if create_file(root, path, content):
            runner.inform(f"Created {path.resolve().relative_to(root)}.")
