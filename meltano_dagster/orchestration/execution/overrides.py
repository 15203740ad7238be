"""Overrides: the options, settings and variables that a step is given beside the project's files.

Where one was given decides what it may hold, and what it may do to state. Dagster stores a run's
config, so a secret may not be written out there. What is given at launch is for one run, while
what the user's code gives is as ordinary as meltano.yml.
"""

from __future__ import annotations

import datetime as dt
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from enum import IntEnum, auto
from functools import cache
from typing import Any

import dagster as dg
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError, Problem, Warn
from meltano_dagster.masking.secrets import looks_secret, secrets_in
from meltano_dagster.orchestration.internals import default_config, key_of_resource, variable_of
from meltano_dagster.project.keys import flatten, is_within, values_of, variable_name
from meltano_dagster.project.misspellings import SettingNames
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import expand, references, without_references
from meltano_dagster.settings.resolver import Resolver

RESOURCE_KEY = "meltano"

_SWITCHES = ("true", "false", "0", "1")  # As in USE_PASSWORD=true.
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d(?:[T -]\d\d:\d\d[\d:.+Z-]*)?")
_PUBLIC_NAME = re.compile(r"^_|(?:^|_)(?:schema|dataset|dbname)$", re.IGNORECASE)
_SHORTEST_SECRET = 6
_BY_PLUGIN = ("mappings", "resync", "verify")


class Origin(IntEnum):
    """Where an override was given. A later one beats an earlier."""

    RESOURCE = auto()
    """`MeltanoResource(...)`, in the user's code."""
    JOB = auto()
    """The `config` of a job, in the user's code, which Dagster stores with each run."""
    CALL = auto()
    """The arguments of `MeltanoResource.run`, which may come from a vault."""
    LAUNCH = auto()
    """The run's config, as from the launchpad."""


class Variable(Struct, frozen=True):
    """A `dg.EnvVar`: a value that is read from the environment when the step runs."""

    name: str
    is_integer: bool = False


class Override(Confidential, frozen=True):
    """One value. Its path is `(option,)`, `("env", variable)` or `("settings", plugin, name)`."""

    path: tuple[str, ...]
    value: Any
    origin: Origin


def overrides_in(config: Mapping[str, Any], origin: Origin) -> Iterator[Override]:
    """Take the resource's config apart, so that one value can be laid over another."""
    for option, value in config.items():
        if option == "settings":
            for plugin, values in (value or {}).items():
                if not isinstance(values, Mapping):
                    raise ConfigurationError(
                        f"`settings` go by plugin, and '{plugin}' holds no settings.",
                        "Write them as `{PLUGIN: {SETTING: VALUE}}`.",
                    )
                parsed = {name: _with_variables(each) for name, each in values.items()}
                for name, written in flatten(parsed):
                    yield Override((option, plugin, name), written.value, origin)
        elif option in ("env", *_BY_PLUGIN):
            for name, each in (value or {}).items():
                yield Override((option, name), _with_variables(each), origin)
        else:
            yield Override((option,), _with_variables(value), origin)


def resource_overrides(
    resource: object, defaults: Mapping[str, Any], context: dg.OpExecutionContext
) -> Iterator[Override]:
    """The resource's config, each value with where it was given. `defaults` are its fields'.

    Once a run has any config for a resource, Dagster drops all that the code gave it. So that is
    taken from the resource's definition, where it stands as the default.
    """
    key = key_of_resource(context, resource)

    def values(config: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
        return {each.path: each.value for each in overrides_in(config, Origin.RESOURCE)}

    def of_run(run_config: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
        entry = (run_config.get("resources") or {}).get(key or RESOURCE_KEY)
        return values((entry or {}).get("config") or {})

    unset = values(defaults).items()
    in_run = of_run(context.run.run_config)
    in_code = values(default_config(context.job_def.resource_defs[key] if key else None))
    # Dagster keeps a job's `config` as the default of a mapping, filled in with ours.
    filled = of_run(default_config(context.job_def.config_mapping if key else None))
    in_job = {path: value for path, value in filled.items() if (path, value) not in unset}
    yield from (Override(path, value, Origin.RESOURCE) for path, value in in_code.items())
    for path, value in in_job.items():
        if value != in_code.get(path):
            yield Override(path, value, Origin.JOB)
    ordinary = {**in_code, **in_job}.items()
    for path, value in values({name: getattr(resource, name) for name in defaults}).items():
        if path in in_run:
            # The launchpad starts out filled with what the code gives.
            if (path, in_run[path]) not in ordinary:
                yield Override(path, value, Origin.LAUNCH)
        elif path not in in_job and (path, value) not in unset:
            yield Override(path, value, Origin.RESOURCE)


def as_config(value: Any) -> Any:
    """A value for Dagster's config, in which a `dg.EnvVar.int` stays marked as an integer."""
    if isinstance(value, int) and (name := variable_of(value)):
        return {"env": name, "type": "integer"}
    if isinstance(value, Mapping):
        return {key: as_config(item) for key, item in value.items()}
    return [as_config(item) for item in value] if isinstance(value, list) else value


def _with_variables(value: Any) -> Any:
    """The value as JSON would hold it, with a `Variable` for each `dg.EnvVar`."""
    if variable := variable_of(value):
        return Variable(variable, isinstance(value, int))
    match value:
        case {"env": str(name), **rest} if rest in ({}, {"type": "integer"}):
            return Variable(name, bool(rest))
        case Mapping():
            return {key: _with_variables(item) for key, item in value.items()}
        case list() | tuple():
            return [_with_variables(item) for item in value]
        case dt.date():
            return value.isoformat()
        case os.PathLike():
            return os.fspath(value)
        case None | str() | int() | float() | Decimal():
            return value
    raise ConfigurationError(
        f"An override cannot be of the type {type(value).__name__}.",
        "Give text, a number, a date, or a list or mapping of those.",
    )


class Overrides:
    """The overrides that hold for a step: for each path, the one from the latest origin."""

    def __init__(self, given: Iterable[Override]) -> None:
        self._given = sorted(given, key=lambda each: each.origin)
        self._by_path = {each.path: each for each in self._given}

    def launched(self) -> set[str]:
        """The options of which anything was given at launch."""
        return {each.path[0] for each in self._given if each.origin is Origin.LAUNCH}

    def launched_under(self, option: str) -> list[tuple[str, ...]]:
        """The rest of each path that was given at launch, such as a plugin and its setting."""
        return [each.path[1:] for each in self._under(option) if each.origin is Origin.LAUNCH]

    def without_launched(self, options: Sequence[str]) -> Overrides:
        return Overrides(
            each
            for each in self._given
            if each.origin is not Origin.LAUNCH or each.path[0] not in options
        )

    def without_plugins(self, names: Collection[str]) -> Overrides:
        return Overrides(
            each
            for each in self._given
            if each.path[0] not in ("settings", *_BY_PLUGIN) or each.path[1] not in names
        )

    def option(self, name: str, workspace: Workspace) -> Any:
        override = self._by_path.get((name,))
        return override and _read(override, workspace)

    def by_plugin(self, option: str, workspace: Workspace) -> dict[str, list[str]]:
        return {each.path[1]: _read(each, workspace) for each in self._under(option)}

    def secrets(self, workspace: Workspace) -> Iterator[str]:
        """The texts to mask: all that `run` was given, since a vault's value may have any name.

        Dates, extras and the parts of a table's name are known to be none, and are worth showing.
        """
        for each in self._given:
            if each.origin is Origin.CALL and not _PUBLIC_NAME.search(each.path[-1]):
                for text in secrets_in(_read(each, workspace), whole=True):
                    if len(text) >= _SHORTEST_SECRET and not _MOMENT.fullmatch(text):
                        yield text

    def passed_to(self, extractor: Plugin, workspace: Workspace) -> dict[tuple[str, ...], Any]:
        """The settings and variables that `run` was given, and that reach an extractor."""
        names = [member.name for member in extractor.lineage()]
        return {
            each.path: _read(each, workspace)
            for each in self._given
            if each.origin is Origin.CALL
            and (each.path[0] == "env" or (each.path[0] == "settings" and each.path[1] in names))
        }

    def secret_paths(self, workspace: Workspace) -> set[tuple[str, ...]]:
        is_secret = _secret_test(workspace)
        return {
            each.path for each in (*self._under("settings"), *self._under("env")) if is_secret(each)
        }

    def applied(self, workspace: Workspace) -> Workspace:
        """The workspace with their environment, variables and settings."""
        environment = self.option("environment", workspace)
        workspace = replace(workspace, environment=environment or workspace.environment)
        if ("env", "MELTANO_ENVIRONMENT") in self._by_path:
            # Plugins would see one environment, and state another.
            raise ConfigurationError(
                "An override in `env` cannot set MELTANO_ENVIRONMENT.", "Give it as `environment`."
            )
        is_secret = _secret_test(workspace)

        def read(each: Override) -> Any:
            has_secret = is_secret(each)
            if has_secret and each.origin in (Origin.JOB, Origin.LAUNCH):
                raise ConfigurationError(
                    f"The override of {each.path[-1]} holds a secret, and Dagster stores run "
                    "config.",
                    "Give the name of a variable instead, as $NAME. Then change that secret, and "
                    "delete this run.",
                    code="secret-in-config",
                )
            expands = each.origin is not Origin.CALL
            return _read(each, workspace, expands=expands, has_secret=has_secret)

        forced = {each.path[1]: _as_text(each, read(each)) for each in self._under("env")}
        settings: dict[str, dict[str, Any]] = {}
        for each in self._under("settings"):
            settings.setdefault(each.path[1], {})[each.path[2]] = read(each)
        inputs = replace(workspace.inputs, forced_env=forced, forced_settings=settings)
        return replace(workspace, inputs=inputs)

    def refuse_misspellings(self, workspace: Workspace, warn: Warn) -> None:
        """Raise for a near miss of a setting, which its plugin would ignore and run as usual."""
        project = workspace.project
        known: dict[str, SettingNames] = {}
        for each in self._under("settings"):
            plugin, name = project.plugin(each.path[1]), each.path[2]
            if plugin.name not in known:
                written = _written_names(workspace, plugin)
                extras = [setting.name for setting in plugin.settings if setting.is_extra]
                known[plugin.name] = SettingNames(plugin, [*written, *extras])
            if miss := known[plugin.name].near_miss(name):
                raise ConfigurationError(
                    f"The {plugin} has no setting '{miss[0]}' to override.",
                    f"Did you mean '{miss[1]}'? If not, declare it under the plugin's `settings`.",
                    code="misspelt-override",
                )
            if is_unknown_setting(workspace, plugin, name):
                message = f"The {plugin} declares no setting '{name}', and may ignore it."
                warn(Problem(message, code="undeclared-setting"))
        for each in self._under("env"):
            _refuse_misspelt_variable(each.path[1], workspace)
        for option in _BY_PLUGIN:
            for each in self._under(option):
                project.plugin(each.path[1], PluginType.EXTRACTORS)

    def _under(self, option: str) -> list[Override]:
        return [each for path, each in self._by_path.items() if path[0] == option]


def _read(
    override: Override, workspace: Workspace, *, expands: bool = False, has_secret: bool = False
) -> Any:
    """An override's value, with each `dg.EnvVar` read and, if it `expands`, each `$NAME` too."""
    name = override.path[-1]

    def outside() -> dict[str, str]:
        return {**values_of(workspace.resolver.inputs.dotenv), **workspace.inputs.shell}

    def unset(variable: str) -> None:
        # A dollar sign in a password reads as a variable, whose name is then part of the secret.
        named = "a variable" if has_secret else f"${variable}"
        raise ConfigurationError(
            f"The override of {name} refers to {named}, which is not set.",
            "Set it where the step runs, or in .env.",
            code="unset-variable",
        )

    def walk(value: Any) -> Any:
        match value:
            case Variable(variable, is_integer):
                text = workspace.inputs.shell.get(variable)
                if text is None and (text := outside().get(variable)) is None:
                    return unset(variable)
                try:
                    return int(text) if is_integer else text
                except ValueError:
                    message = f"The override of {name} needs a whole number in ${variable}."
                    raise ConfigurationError(message) from None
            case str() if expands and "$" in value:
                return expand(value, outside(), unset)
            case Mapping():
                return {key: walk(item) for key, item in value.items()}
            case list():
                return [walk(item) for item in value]
        return value

    return walk(override.value)


def _as_text(override: Override, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ConfigurationError(
            f"The override of {override.path[-1]} is a variable, so it must be text or a number.",
            "Put quotes around it.",
        )
    return str(value)


def _secret_test(workspace: Workspace) -> Callable[[Override], bool]:
    """A test of whether an override holds a secret itself, rather than the name of one."""
    variables = cache(lambda: set(_secret_variables(workspace.resolver)))

    def holds_secret(override: Override) -> bool:
        name, value = override.path[-1], override.value
        if override.path[0] == "settings":
            is_sensitive = workspace.project.plugin(override.path[1]).is_sensitive(name)
        else:
            is_sensitive = name in variables()
        is_text = isinstance(value, str) and value.lower() not in _SWITCHES
        whole = is_sensitive or (is_text and looks_secret(name))
        if override.origin is Origin.CALL:
            return whole or any(secrets_in(value, whole=False))
        return any(without_references(text) for text in secrets_in(value, whole=whole))

    return holds_secret


def _secret_variables(resolver: Resolver) -> Iterator[str]:
    """The variables that a sensitive setting is read from, or is set to, as in `key: $NAME`."""
    for plugin in [None, *resolver.project.plugins]:
        with suppress(ConfigurationError):  # It stops that plugin, and must not stop another.
            settings = resolver.plugin(plugin).settings if plugin else resolver.settings
            for setting in settings.definitions.values():
                if not setting.sensitive:
                    continue
                yield from settings.read_names(setting)
                for found in settings.candidates(setting):
                    for text in secrets_in(found.value, whole=True):
                        yield from () if without_references(text) else references(text)


def is_unknown_setting(workspace: Workspace, plugin: Plugin, name: str) -> bool:
    """Whether a plugin lacks a setting. One that the project defines itself may have any."""
    declared = [each for setting in plugin.settings for each in setting.names]
    known = [each.partition(".")[0] for each in (*declared, *_written_names(workspace, plugin))]
    is_custom = any(member.is_custom for member in plugin.lineage())
    return not (is_custom or plugin.problem or is_within(name, known))


def _written_names(workspace: Workspace, plugin: Plugin) -> list[str]:
    """The settings that the project's files give a plugin, which it need not declare."""
    return [
        name
        for member in plugin.lineage()
        for given in (member.configuration, workspace.resolver.in_environment(member))
        for name in given.values
    ]


def _refuse_misspelt_variable(variable: str, workspace: Workspace) -> None:
    """Raise for a name that starts as a plugin's variables do, and just misses a setting."""
    project, meant = workspace.project, None
    for plugin in project.plugins:
        for prefix in {f"{variable_name(each)}_" for each in (plugin.name, plugin.namespace)}:
            if not variable.startswith(prefix):
                continue
            declared = [name for setting in plugin.settings for name in setting.names]
            names = {
                variable_name(name).lower()
                for name in (*declared, *_written_names(workspace, plugin))
            }
            if (rest := variable.removeprefix(prefix).lower()) in names:
                return
            miss = SettingNames(plugin, sorted(names)).near_miss(rest)
            meant = meant or (miss and f"{prefix}{variable_name(miss[1])}")
    if meant and meant != variable:
        texts = (path.read_text(errors="replace") for path in project.files)
        if not any(re.search(rf"\b{re.escape(variable)}\b", text) for text in texts):
            raise ConfigurationError(
                f"No setting is read from {variable}, and the project does not mention it.",
                f"Did you mean {meant}? If not, name it under `env` in meltano.yml.",
                code="misspelt-override",
            )
