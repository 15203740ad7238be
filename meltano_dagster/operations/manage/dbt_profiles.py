"""A profiles.yml for dbt that takes every value from the plugin's settings, through variables."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from meltano_dagster.project.keys import variable_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.setting import Kind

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
    """None if the plugin does not show which adapter it is for."""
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
    """Plain `dbt` has no connection of its own, and takes that of the loader before it."""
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
