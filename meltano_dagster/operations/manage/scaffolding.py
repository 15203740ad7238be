"""The files that a new project and a new dbt plugin start with. None that is there is touched."""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from meltano_dagster.dbt.invocation import Dbt
from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.files import write_atomically
from meltano_dagster.project.keys import variable_name
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.project import PROJECT_FILE
from meltano_dagster.project.setting import Kind
from meltano_dagster.project.text_edit import edit_text
from meltano_dagster.project.yaml.read import read_yaml
from meltano_dagster.runtime.context import RunContext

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
    """Make a new project. `force` replaces meltano.yml, and no other file is ever replaced."""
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
    """Make `output`, where the Hub's file loaders and DuckDB write, and which some need."""
    if not (root / "output").exists():
        create_file(root, root / "output" / ".gitignore", "*\n!.gitignore\n")


def create_file(root: Path, path: Path, content: str | bytes, *, mode: int | None = None) -> bool:
    """Write a file, unless something is in its place or a link leads it out of the project."""
    if os.path.lexists(path) or not path.resolve().is_relative_to(root.resolve()):
        return False
    write_atomically(path, content, mode=mode)
    return True


_PROFILE = "meltano"
# The Hub's `dbt` transformer selects models by this project's name.
_DBT_PROJECT = f"""\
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
_DBT_IGNORED = "target/\ndbt_packages/\nlogs/\n.user.yml\n"


def is_replaced_bundle(required: DefinitionName) -> bool:
    """Whether it is a dbt bundle of Meltano's. Those need a git host, and suit only old dbts."""
    is_of_meltano = required.type is PluginType.FILES and required.variant == "meltano"
    return is_of_meltano and re.fullmatch(r"files-dbt(-\w+)?", required.name) is not None


def with_working_dbt(pip_url: str) -> str:
    """The `pip_url` with a dbt that installs and runs.

    The Hub pins its transformers to dbt 1.2 and 1.3, which predate Python 3.11.
    From 1.12 on, installing dbt downloads a program from outside the package index.
    """
    return re.sub(r"\bdbt-core(?!\S)", "dbt-core<1.12", _OUTDATED_PIN.sub(r"\1", pip_url))


def create_dbt_project(context: RunContext, plugin: Plugin) -> None:
    """Write what is missing for dbt to run. A dbt project that is there gains only a profile."""
    root = context.workspace.project.root
    dbt = Dbt(context, context.workspace.resolver.plugin(plugin))
    folder = dbt.project_directory
    if folder == context.workspace.cwd:  # The plugin names no folder.
        return
    files: dict[Path, str] = {}
    profile = _PROFILE
    if (project_file := folder / "dbt_project.yml").exists():
        document = read_yaml(project_file)
        profile = str((isinstance(document, dict) and document.get("profile")) or profile)
    else:
        has_flags = not _PIN_BEFORE_FLAGS.search(plugin.pip_url or "")
        files[project_file] = _DBT_PROJECT + _FLAGS * has_flags
        files[folder / "models" / ".gitkeep"] = ""
        files[folder / ".gitignore"] = _DBT_IGNORED
    profiles = dbt.paths.profiles / "profiles.yml"
    if text := profiles_text(plugin, profile):
        files[profiles] = text
        if "type: duckdb" in text:
            create_output_folder(root)
    elif not profiles.exists():
        context.warn(
            Problem(
                f"The adapter of the {plugin} is not known.",
                f"Write {profiles}.",
                code="dbt-adapter-unknown",
            )
        )
    for path, content in files.items():
        if create_file(root, path, content):
            context.inform(f"Created {path.resolve().relative_to(root)}.")


_REQUIRED = object()
_POSTGRES = {
    **dict.fromkeys(("host", "user", "dbname", "schema"), _REQUIRED),
    "password": "",
    "port": 5432,
    "sslmode": None,
    "role": None,
}
# Each adapter's keys with their defaults, whose types are those of the values. None is for text.
_ADAPTERS: Mapping[str, Mapping[str, Any]] = {
    "postgres": {**_POSTGRES, "search_path": None, "keepalives_idle": 0},
    "redshift": {
        **_POSTGRES,
        **dict.fromkeys(("cluster_id", "iam_profile")),
        "port": 5439,
        "sslmode": "prefer",
        "method": "database",
        "autocreate": False,
        "ra3_node": False,
        "db_groups": [],
    },
    "snowflake": {
        **dict.fromkeys(("account", "user", "database", "schema"), _REQUIRED),
        **dict.fromkeys(("warehouse", "role", "password")),
        **dict.fromkeys(("private_key_path", "private_key_passphrase")),
    },
    "bigquery": {
        **dict.fromkeys(("project", "dataset"), _REQUIRED),
        **dict.fromkeys(("keyfile", "client_id", "client_secret", "refresh_token", "token_uri")),
        "method": "service-account",
    },
    "duckdb": {"path": "output/warehouse.duckdb", "schema": "main"},
    "athena": {
        **dict.fromkeys(("s3_staging_dir", "region_name", "schema"), _REQUIRED),
        **dict.fromkeys(("aws_access_key_id", "aws_secret_access_key", "aws_profile_name")),
        **dict.fromkeys(("work_group", "s3_data_dir", "s3_tmp_table_dir")),
        "database": "awsdatacatalog",
        "s3_data_naming": "schema_table_unique",
        "debug_query_state": False,
        "num_retries": 5,
        "num_boto3_retries": 5,
        "poll_interval": 1,
        "lf_tags_database": {},
        "seed_s3_upload_args": {},
    },
}
_FILE_KEYS = ("path", "keyfile", "private_key_path")
_SETTING_OF_KEY = {"method": "auth_method"}
# What the common loaders call a key, where they do not use dbt's word.
_LOADER_SETTINGS = {
    "dbname": ("database",),
    "database": ("dbname",),
    "project": ("project_id",),
    "keyfile": ("credentials_path",),
    "path": ("filepath", "database"),
}
_NOT_OF_THE_CONNECTION = ("project_dir", "profiles_dir", "target_path", "skip_pre_invoke", "type")
_DEFAULT_OF_KIND: Mapping[Kind | None, Any] = {Kind.BOOLEAN: False, Kind.ARRAY: []}
_HEADER = "# The values come from the settings of the plugin in meltano.yml, through variables.\n"


def profiles_text(plugin: Plugin, profile: str) -> str | None:
    """The text of its profiles.yml, or None if the plugin does not show its adapter."""
    if any(setting.name == "target" for setting in plugin.settings):
        target, outputs = "postgres", list(_outputs_after_loaders())
    elif adapter := _adapter(plugin):
        target, outputs = adapter, [f"    {adapter}:", *_own_output(plugin, adapter)]
    else:
        return None
    lines = [f"{json.dumps(profile)}:", f"  target: {target}", "  outputs:", *outputs]
    return _HEADER + "\n".join(lines) + "\n"


def _adapter(plugin: Plugin) -> str | None:
    named = re.findall(r"\bdbt-([a-z]+)", f"{plugin.definition.name} {plugin.pip_url}")
    others = [name for name in named if name not in ("core", "ext")]
    return min(others, key=lambda name: name not in _ADAPTERS, default=None)


def _own_output(plugin: Plugin, adapter: str) -> Iterator[str]:
    kinds = {setting.name: setting.kind for setting in plugin.settings if not setting.is_extra}
    defaults = _ADAPTERS.get(adapter) or {
        name: _DEFAULT_OF_KIND.get(kind)
        for name, kind in kinds.items()
        if name not in _NOT_OF_THE_CONNECTION and name.isidentifier()
    }
    yield f"      type: {adapter}"
    for key, default in defaults.items():
        setting = _SETTING_OF_KEY.get(key, key)
        # Plugins that inherit from this one set the variables of its definition too.
        variables = [variable_name(plugin.definition.name, setting)]
        yield _line(key, variables, default, kinds.get(setting))


def _outputs_after_loaders() -> Iterator[str]:
    """The outputs of plain `dbt`, which takes the connection of the loader before it."""
    for adapter in ("postgres", "redshift", "snowflake", "bigquery", "duckdb"):
        yield from (f"    {adapter}: &{adapter}", f"      type: {adapter}")
        for key, default in _ADAPTERS[adapter].items():
            variables = [variable_name("dbt", adapter, _SETTING_OF_KEY.get(key, key))]
            if key in ("schema", "dataset"):
                variables = ["DBT_TARGET_SCHEMA"]
            elif key != "method":
                names = (key, *_LOADER_SETTINGS.get(key, ()))
                variables += [variable_name("meltano_load", name) for name in names]
            yield _line(key, variables, default, None)
        yield f"    target_{adapter}: *{adapter}"  # A loader's `dialect` defaults to its namespace.


def _line(key: str, variables: Sequence[str], default: Any, kind: Kind | None) -> str:
    """The first of the variables that is set. An error about a required key names the first."""
    value = " or ".join(f"env_var('{name}', '')" for name in variables)
    if default is _REQUIRED:
        value = f"{value} or " * (len(variables) > 1) + f"env_var('{variables[0]}')"
    elif isinstance(default, bool):
        value = f"({value}) | lower == 'true'"
    elif isinstance(default, int):
        value = f"({value} or {default}) | int"
    elif isinstance(default, list | dict):
        value = f"fromjson({value} or '{default}')"
    elif kind is Kind.ARRAY:  # The Hub makes `sslmode` a list, and dbt takes one text.
        value = f"(fromjson({value} or '[]') or [{default!r}])[0]"
    elif kind is Kind.INTEGER:
        value = f"({value}) | int(none)"
    elif key in _FILE_KEYS:
        # dbt runs in its own folder, while loaders take a path from the project's.
        root = "env_var('MELTANO_PROJECT_ROOT') ~ '/'"
        whole = f"p and ('' if p[0] in '/~' or ':' in p else {root}) ~ p"
        return f'      {key}: "{{% set p = {value} or {default!r} %}}{{{{ {whole} }}}}"'
    elif default != "":
        value = f"{value} or {default!r}"
    return f'      {key}: "{{{{ {value} }}}}"'
