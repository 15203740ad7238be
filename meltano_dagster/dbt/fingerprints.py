"""Fingerprints of what dbt reads, to know when `dbt parse` and `dbt deps` can be left out.

They go by content alone, so that they hold in a copy of the project.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from meltano_dagster.dbt.project import (
    PACKAGE_FILES,
    WRITTEN_FOLDERS,
    lenient_text,
    packages_directory,
    project_name,
    project_settings,
    read_entries,
    read_mapping,
    rendered_path,
    usual_folder,
)

SECRET_PREFIX = "DBT_ENV_SECRET"

_LOCK_FILE = "package-lock.yml"
_OTHER_FILES = ("dbt_project.yml", "selectors.yml", "catalogs.yml", ".dbtignore")

# Each setting of dbt_project.yml that names folders, with its older name and its default.
_FOLDERS: dict[tuple[str, ...], list[str]] = {
    ("model-paths", "source-paths"): ["models"],
    ("seed-paths", "data-paths"): ["seeds"],
    ("macro-paths",): ["macros"],
    ("test-paths",): ["tests"],
    ("analysis-paths",): ["analyses"],
    ("snapshot-paths",): ["snapshots"],
    ("function-paths",): ["functions"],
    ("docs-paths",): [],
}
_PARSED_FILE = re.compile(r"[^.#~].*\.(sql|py|ya?ml|md|csv)", re.IGNORECASE)

# The options that change a manifest, or whether there is one. Logs and paths are not among them.
_PARSE_OPTION = re.compile(
    r"DBT_ENV_CUSTOM_ENV_.*|DBT_(ENGINE_)?(TARGET|PROFILE|FULL_REFRESH|STORE_FAILURES"
    r"|WARN_ERROR|WARN_ERROR_OPTIONS|VERSION_CHECK|STATIC_PARSER|USE_EXPERIMENTAL_PARSER)"
)
# YAML may double or escape the quotes. Unless the argument ends here, the name is computed.
_ENV_VAR_CALL = re.compile(
    r"""\benv_var\s*\(\s*(?:[\\'"]+(?P<name>[\w.-]+)[\\'"]+\s*(?P<ends>[,)])?)?"""
)


def manifest_fingerprint(project_dir: Path, profiles_dir: Path, env: Mapping[str, str]) -> str:
    """Return a hash of the files and variables that `dbt parse` reads."""
    files = {"profiles": profiles_dir / "profiles.yml"}
    for label, folder in _projects(project_dir, env, installed=True):
        files.update((f"{label}/{name}", path) for name, path in _parsed_files(folder, env))
    variables = _variables_read(files.values(), env)
    variables.update(filter(_PARSE_OPTION.fullmatch, env))
    return _fingerprint(
        {label: _digest(path) for label, path in files.items()}, variables, project_dir, env
    )


def packages_fingerprint(project_dir: Path, env: Mapping[str, str] | None = None) -> str | None:
    """Return a hash of what `dbt deps` reads, or None if the project declares no package.

    `dbt deps` writes the lock file, which counts, so take the one to keep after it has run.
    """
    env = env or {}
    if not any(_declares_packages(project_dir / name) for name in PACKAGE_FILES):
        return None
    files = {_LOCK_FILE: project_dir / _LOCK_FILE}
    names = {}
    # dbt installs a local package as a link that has its name, so its other files do not count.
    for label, folder in _projects(project_dir, env, installed=False):
        files.update((f"{label}/{name}", folder / name) for name in PACKAGE_FILES)
        names[f"{label}/name"] = project_name(folder)
    digests = {label: _digest(path) for label, path in files.items()}
    return _fingerprint(digests | names, _variables_read(files.values(), env), project_dir, env)


def _projects(root: Path, env: Mapping[str, str], *, installed: bool) -> Iterator[tuple[str, Path]]:
    """Yield the project and its packages, under labels that hold no absolute path."""
    pending = [("project", root)]
    if installed:
        packages = sorted(packages_directory(root, env).glob("*"))
        pending += [(f"installed {path.name}", path) for path in packages]
    seen = set()
    for label, folder in pending:
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        yield label, folder
        local = enumerate(_local_packages(folder, env))
        pending += [(f"{label} local {number}", path) for number, path in local]


def _local_packages(folder: Path, env: Mapping[str, str]) -> Iterator[Path]:
    for name in PACKAGE_FILES:
        for package in read_entries(folder / name, "packages"):
            if path := rendered_path(package.get("local"), env):
                yield folder / path


def _declares_packages(path: Path) -> bool:
    content = read_mapping(path)
    return content is None or bool(content.get("packages"))


def _parsed_files(folder: Path, env: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    for name in (*_OTHER_FILES, *PACKAGE_FILES, _LOCK_FILE):
        yield name, folder / name
    written = {usual_folder(folder, key, env) for key in WRITTEN_FOLDERS}
    for number, named in enumerate(_named_folders(project_settings(folder))):
        # Where only dbt can tell, look everywhere.
        top = folder / (rendered_path(named, env) or ".")
        for current, subfolders, names in os.walk(top):
            subfolders[:] = [name for name in subfolders if Path(current, name) not in written]
            for name in filter(_PARSED_FILE.fullmatch, names):
                path = Path(current, name)
                yield f"{number}/{path.relative_to(top)}", path


def _named_folders(settings: Mapping[str, Any]) -> Iterator[object]:
    for keys, default in _FOLDERS.items():
        named = next((settings[key] for key in keys if settings.get(key) is not None), default)
        yield from named if isinstance(named, list) else [named]


def _variables_read(paths: Iterable[Path], env: Mapping[str, str]) -> set[str]:
    templates = [path for path in paths if path.suffix.lower() != ".csv"]
    calls = [call for path in templates for call in _ENV_VAR_CALL.finditer(lenient_text(path))]
    names = {call["name"] for call in calls if call["ends"]}
    if computed := [call["name"] for call in calls if not call["ends"]]:
        # Such a name is put together from a prefix, or else spelled out somewhere in the project.
        prefixes = tuple(filter(None, computed))
        words = {word for path in templates for word in re.findall(r"\w{2,}", lenient_text(path))}
        names.update(name for name in env if name in words or name.startswith(prefixes))
    return names


def _fingerprint(
    files: Mapping[str, str | None],
    variables: Iterable[str],
    project_dir: Path,
    env: Mapping[str, str],
) -> str:
    values = {name: _portable(name, project_dir, env) for name in variables if name in env}
    return hashlib.sha256(json.dumps([files, values], sort_keys=True).encode()).hexdigest()


def _portable(name: str, project_dir: Path, env: Mapping[str, str]) -> str:
    """Return as much of a variable's value as stays the same when the project moves."""
    if name.startswith(SECRET_PREFIX):  # dbt keeps these out of the manifest.
        return ""
    value = env[name]
    roots = {"dbt": str(project_dir.absolute()), "meltano": env.get("MELTANO_PROJECT_ROOT")}
    for label, root in roots.items():
        if root:
            value = re.sub(rf"(?<![\w.-]){re.escape(root)}(?=/|$)", f"\0{label}", value)
    return value


def _digest(path: Path) -> str | None:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):  # A seed can be large.
                digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()
