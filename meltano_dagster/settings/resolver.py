"""The layers of variables and settings, in the order in which Meltano lays them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.project.entries import Environment
from meltano_dagster.project.keys import Written, flatten, nest, variable_name
from meltano_dagster.project.plugin import Configuration, Plugin, PluginMapping
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.project.project_settings import PROJECT_SETTINGS
from meltano_dagster.project.setting import Setting, kind_of
from meltano_dagster.project.yaml_read import YamlMap
from meltano_dagster.settings import sources
from meltano_dagster.settings.expansion import expand, without_references
from meltano_dagster.settings.secrets import secrets_in
from meltano_dagster.settings.sources import Found, Layer, Store
from meltano_dagster.settings.values import Settings

Variables = Mapping[str, Written]

# These are unset outside a pipeline by design, so a reference to one is no slip.
_PIPELINE_PREFIXES = ("MELTANO_EXTRACT", "MELTANO_LOAD", "MELTANO_TRANSFORM", "MELTANO_MAP")


@dataclass(frozen=True, repr=False)
class Inputs:
    """All that decides a setting besides the project's files."""

    shell: Mapping[str, str] = field(default_factory=dict)
    dotenv: Variables = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The project's own settings, as the command line gives them."""
    forced_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that beat every level of `env`, as Dagster's launchpad gives them."""
    forced_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Settings and extras that beat every store, by the plugin's name."""


@dataclass(frozen=True, repr=False)
class ResolvedPlugin:
    """A plugin in one place: alone, or after the others of a pipeline."""

    plugin: Plugin
    settings: Settings
    variables: Mapping[str, str]
    """What its values can refer to."""
    declared_variables: Mapping[str, str]
    """Those from its own and the environment's `env`, which beat the ones made from settings."""
    mapping: Mapping[str, Any] = field(default_factory=dict)

    def config(self, *, safe: bool = False) -> dict[str, Any]:
        if not self.plugin.type.is_singer:
            return self.settings.flat(safe=safe)
        # A mapping reaches its mapper as written, with its nulls and its dotted stream names.
        return {**self.settings.config(safe=safe), **self.mapping}

    def secrets(self) -> Iterator[str]:
        yield from _secrets_of(self.settings)
        yield from secrets_in(self.declared_variables, whole=False)

    def process_variables(self) -> dict[str, str]:
        return {**self.variables, **self.settings.as_variables(), **self.declared_variables}

    def pipeline_variables(self) -> dict[str, str]:
        """What the plugins after it in a pipeline are told about it."""
        return {**_identity(self.plugin), **self.settings.as_variables()}


class Resolver:
    """Resolves settings for one project in one environment. `warnings` grows as it does."""

    def __init__(
        self,
        project: MeltanoProject,
        environment: Environment | None,
        inputs: Inputs,
        stored: Callable[[Plugin], Mapping[str, Any]] = lambda _: {},
    ) -> None:
        self.project = project
        self.environment = environment
        self.inputs = inputs
        self.warnings: dict[Problem, None] = {}
        self._stored = stored
        self._strict = False
        self.system_directory = Path(
            project.root, inputs.shell.get("MELTANO_SYS_DIR_ROOT") or ".meltano"
        ).resolve()
        self._outside = _located(
            {
                **inputs.shell,
                **inputs.forced_env,
                "MELTANO_PROJECT_ROOT": str(project.root),
                "MELTANO_ENVIRONMENT": environment.name if environment else "",
                "MELTANO_SYS_DIR_ROOT": str(self.system_directory),
                "MELTANO_USER_AGENT": "Meltano",
            }
        )
        self._lenient_settings = self._project_settings()

    @cached_property
    def settings(self) -> Settings:
        """The project's own. Strict mode is one of them, which the root `env` can switch on."""
        self._strict = bool(self._lenient_settings["ff.strict_env_var_mode"])
        return self._project_settings() if self._strict else self._lenient_settings

    @property
    def default_environment(self) -> Any:
        """Known even in strict mode with secrets unset, as where definitions are loaded."""
        return self._lenient_settings["default_environment"]

    def plugin(self, plugin: Plugin, pipeline: Mapping[str, str] | None = None) -> ResolvedPlugin:
        """`pipeline` holds the variables that describe the plugins before it in a pipeline."""
        plugin.raise_if_broken()
        resolved = self._resolved(plugin, pipeline or {})
        if plugin.active_mapping is None:
            return resolved
        written = plugin.mappings[plugin.active_mapping]
        config = {
            key: self.expand(
                value,
                resolved.variables,
                f"'{key}' of the mapping '{plugin.active_mapping}'",
                Found(None, Store.FILE, _where(written, key)),
            )
            for key, value in written.items()
        }
        return replace(resolved, mapping=config)

    def mapping(self, mapping: PluginMapping, extractor: ResolvedPlugin) -> ResolvedPlugin:
        return self.plugin(mapping.as_plugin(), extractor.pipeline_variables())

    def expand(self, value: Any, variables: Mapping[str, str], subject: str, source: Found) -> Any:
        # The subject of a variable ends in its name, which may say that it is a secret.
        secrets = list(secrets_in({subject.rpartition(" ")[2]: value}, whole=False))
        return expand(value, variables, lambda name: self._unset(name, subject, source, secrets))

    def state_id_suffix(self) -> str | None:
        if not (self.environment and self.environment.state_id_suffix):
            return None
        variables = _plain({**self.inputs.dotenv, **self._project_variables})
        source = Found(None, Store.FILE, self.environment.location)
        return str(
            self.expand(self.environment.state_id_suffix, variables, "state_id_suffix", source)
        )

    def state_backend(self) -> dict[str, Any]:
        values = [v for v in self.settings.values() if v.setting.name.startswith("state_backend.")]
        backend = nest({v.setting.name: v.value for v in values if v.value is not None})
        return dict(backend["state_backend"])

    def secrets(self) -> set[str]:
        """Those of every plugin, since each is handed the variables that hold the others'."""
        quiet = Resolver(self.project, self.environment, self.inputs)
        quiet.settings = quiet._lenient_settings
        found = set(_secrets_of(quiet.settings))
        for variables in (self.inputs.dotenv, quiet._project_variables):
            found.update(secrets_in(_plain(variables), whole=False))
        for plugin in self.project.plugins:
            found.update(quiet._resolved(plugin, {}).secrets())
        return found

    def _project_settings(self) -> Settings:
        dotenv = self.inputs.dotenv
        root_env = self._expanded_env(self.project.env, {**dotenv, **self._outside})
        self._root = {**self._outside, **root_env, **_located(self.inputs.forced_env)}
        names = partial(sources.variables_read, prefixes=["meltano"], aliases=True)
        layers = [
            sources.values_layer(Store.OVERRIDE, _located(self.inputs.options), "the project"),
            sources.variables_layer(Store.ENV, self._root, names),
            sources.variables_layer(Store.DOTENV, dotenv, names),
            sources.values_layer(Store.FILE, self.project.settings, "the project"),
            sources.default_layer,
        ]
        return Settings(
            owner="the project",
            definitions=PROJECT_SETTINGS,
            layers=layers,
            variables=_plain({**dotenv, **self._root}),
            read_names=names,
            write_prefixes=["meltano"],
            on_unset=self._unset,
        )

    @cached_property
    def _project_variables(self) -> Variables:
        return {**self._root, **_located(self.settings.as_variables())}

    def _resolved(self, plugin: Plugin, pipeline: Mapping[str, str]) -> ResolvedPlugin:
        dotenv = self.inputs.dotenv
        shared = {**self._project_variables, **_located({**pipeline, **_identity(plugin)})}
        layers: list[Layer] = [sources.default_layer]
        inherited: Variables = {}
        for generations, member in reversed(list(enumerate(plugin.lineage()))):
            # A parent's `env` is passed on, but below the shell and the root `env`.
            declared = self._declared_env(member, {**dotenv, **inherited, **shared})
            variables = {**inherited, **shared, **declared}
            own = self._layers(member, variables)
            if member is not plugin:
                own = [sources.inherited_layer(layer, member.name, generations) for layer in own]
            layers[:0] = own
            inherited = {**inherited, **declared}
        visible = _plain({**dotenv, **variables})
        settings = Settings(
            owner=str(plugin),
            definitions=self._definitions(plugin),
            layers=layers,
            variables=visible,
            read_names=_read_names(plugin),
            write_prefixes=[*plugin.variable_prefixes, f"meltano_{plugin.type.verb}"],
            on_unset=self._unset,
            location=plugin.location,
        )
        return ResolvedPlugin(plugin, settings, visible, _plain(declared))

    def _declared_env(self, plugin: Plugin, below: Variables) -> Variables:
        """The plugin's `env` extends the environment's, yet yields to it."""
        of_environment = self._expanded_env(
            self.environment.env if self.environment else YamlMap(), below
        )
        of_plugin = self._expanded_env(plugin.configuration.env, {**below, **of_environment})
        of_both = self._expanded_env(
            self._in_environment(plugin).env, {**below, **of_environment, **of_plugin}
        )
        return {**of_plugin, **of_environment, **of_both, **_located(self.inputs.forced_env)}

    def _layers(self, plugin: Plugin, variables: Variables) -> list[Layer]:
        owner, names = str(plugin), _read_names(plugin)
        return [
            sources.values_layer(Store.OVERRIDE, self._forced(plugin), owner),
            sources.variables_layer(Store.ENV, variables, names),
            sources.variables_layer(Store.DOTENV, self.inputs.dotenv, names),
            sources.values_layer(Store.ENVIRONMENT, self._in_environment(plugin).values, owner),
            sources.values_layer(Store.FILE, plugin.configuration.values, owner),
            sources.database_layer(lambda: self._stored(plugin)),
        ]

    def _definitions(self, plugin: Plugin) -> list[Setting]:
        """The declared settings, and a custom one for each other key that is given a value."""
        definitions = {setting.name: setting for setting in plugin.settings}
        secret = tuple(f"{name}." for s in plugin.settings if s.sensitive for name in s.names)
        for member in reversed(list(plugin.lineage())):
            given = (member.configuration.values, self._in_environment(member).values)
            for values in (*given, self._forced(member)):
                for name, written in values.items():
                    if name not in definitions:
                        definitions[name] = Setting(name, kind_of(written.value), custom=True)
        return [
            replace(setting, sensitive=True) if f"{name}.".startswith(secret) else setting
            for name, setting in definitions.items()
        ]

    def _forced(self, plugin: Plugin) -> Mapping[str, Written]:
        return dict(flatten(self.inputs.forced_settings.get(plugin.name, {})))

    def _in_environment(self, plugin: Plugin) -> Configuration:
        return self.environment.configuration(plugin) if self.environment else Configuration()

    def _expanded_env(self, env: YamlMap, below: Variables) -> Variables:
        visible = _plain(below) if env else {}
        return {
            name: Written(
                self.expand(
                    value, visible, f"variable {name}", Found(None, Store.FILE, env.where(name))
                ),
                env.where(name),
            )
            for name, value in env.items()
        }

    def _unset(self, variable: str, subject: str, source: Found, secrets: Sequence[str]) -> None:
        # A dollar sign in a password reads as a variable, whose name is then part of the secret.
        is_secret = any(f"${variable}" in text and without_references(text) for text in secrets)
        named = "a variable" if is_secret else f"${variable}"
        message = f"The {subject} refers to {named}, which is not set."
        hint = "Set it in the shell or in .env. To keep a dollar sign, write \\$."
        if self._strict:
            raise ConfigurationError(message, hint, source.location)
        if source.store is not Store.DEFAULT and not variable.startswith(_PIPELINE_PREFIXES):
            self.warnings[Problem(message, hint, source.location)] = None


def _secrets_of(settings: Settings) -> Iterator[str]:
    """The secret text in a plugin's settings, in the values that are shadowed too."""
    for setting in settings.definitions.values():
        # A value that cannot be resolved stops its own plugin, and must not stop another.
        with suppress(ConfigurationError):
            for found in settings.candidates(setting):
                if not found.store.is_expanded:
                    yield from secrets_in({setting.name: found.value}, whole=setting.sensitive)
            value = settings.resolve(setting)
            if not value.is_default:
                yield from secrets_in({setting.name: value.value}, whole=setting.sensitive)


def _read_names(plugin: Plugin) -> Callable[[Setting], list[str]]:
    prefixes = [plugin.name, plugin.namespace]
    return partial(sources.variables_read, prefixes=prefixes, aliases=not plugin.inherits)


def _identity(plugin: Plugin) -> dict[str, str]:
    facts = {
        "name": plugin.name,
        "namespace": plugin.namespace,
        "variant": plugin.definition.variant or "default",
    }
    return {variable_name("meltano", plugin.type.singular, k): v for k, v in facts.items()}


def _where(mapping: Mapping[str, Any], key: str) -> Location | None:
    return mapping.where(key) if isinstance(mapping, YamlMap) else None


def _located(values: Mapping[str, Any]) -> dict[str, Written]:
    return {name: Written(value, None) for name, value in values.items()}


def _plain(variables: Variables) -> dict[str, str]:
    return {name: written.value for name, written in variables.items()}
