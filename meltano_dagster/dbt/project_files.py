"""What a dbt project's own files say of its name and folders.

A file that is missing or broken is no error here: dbt reports it better.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

PACKAGE_FILES = ("packages.yml", "dependencies.yml")

_ENV_VAR_VALUE = re.compile(
    r"""\{\{\s*env_var\(\s*['"](\w+)['"]\s*(?:,\s*['"]([^'"]*)['"]\s*)?\)\s*\}\}"""
)


def packages_directory(project_dir: Path, env: Mapping[str, str] | None = None) -> Path:
    """Return the folder that `dbt deps` installs into."""
    return _directory(project_dir, "packages-install-path", "dbt_packages", env or {})


def target_directory(project_dir: Path, env: Mapping[str, str]) -> Path:
    """Return the folder for dbt's artifacts, where no option names one."""
    return _directory(project_dir, "target-path", "target", env)


def log_directory(project_dir: Path, env: Mapping[str, str]) -> Path:
    """Return the folder for dbt's log, where no option names one."""
    return _directory(project_dir, "log-path", "logs", env)


def packages_file(project_dir: Path) -> Path:
    """Return the file for packages. dbt refuses a project that has them in both."""
    usual, other = (project_dir / name for name in PACKAGE_FILES)
    return other if "packages" in (read_mapping(other) or {}) else usual


def project_name(project_dir: Path) -> str | None:
    name = project_settings(project_dir).get("name")
    return name if isinstance(name, str) else None


def _directory(project_dir: Path, key: str, default: str, env: Mapping[str, str]) -> Path:
    return project_dir / (rendered_path(project_settings(project_dir).get(key), env) or default)


def rendered_path(path: object, env: Mapping[str, str]) -> str | None:
    """Fill in a path's `env_var()` calls. Return None if it takes more of Jinja than that."""
    if not isinstance(path, str):
        return None
    filled = _ENV_VAR_VALUE.sub(lambda call: env.get(call[1], call[2] or call[0]), path)
    return None if re.search(r"\{[{%]|\x00", filled) else filled


def project_settings(project_dir: Path) -> dict[str, Any]:
    return read_mapping(project_dir / "dbt_project.yml") or {}


def read_mapping(path: Path) -> dict[str, Any] | None:
    """Return a YAML 1.1 file's mapping: empty if there is no file, and None if it is broken."""
    try:
        content = yaml.safe_load(lenient_text(path)) or {}
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def lenient_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
