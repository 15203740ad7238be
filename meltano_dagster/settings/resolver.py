"""The resolver, which lays variables and settings in the order in which Meltano does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from msgspec import field
from msgspec.structs import replace

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import Problem
from meltano_dagster.masking.secrets import secrets_in
from meltano_dagster.project.entries import Environment
from meltano_dagster.project.keys import Written, flatten, nest, unlocated, values_of, variable_name
from meltano_dagster.project.plugin import Configuration, Plugin, PluginMapping
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.project.setting import PROJECT_SETTINGS, Setting, kind_of
from meltano_dagster.project.yaml.read import YamlMap, where_in
from meltano_dagster.settings import sources
from meltano_dagster.settings.expansion import Expander, Subject
from meltano_dagster.settings.sources import Layer, Store
from meltano_dagster.settings.values import Settings


class Inputs(Confidential, frozen=True):
    """What settings are resolved from, beside the project's files and the system database."""

    shell: Mapping[str, str] = field(default_factory=dict)
    dotenv: Mapping[str, Written] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The project's own settings, as the command line gives them."""
    forced_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that beat every level of `env`, as Dagster's launchpad gives them."""
    forced_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Settings and extras that beat every store, by the plugin's name."""


class ResolvedPlugin(Confidential, frozen=True):
    """A plugin with its settings and variables: alone, or after the others of a pipeline."""

    plugin: Plugin
    settings: Settings
    declared_variables: Mapping[str, str]
    """Those from its own and the environment's `env`, which beat the ones made from settings."""
    mapping: Mapping[str, Any] = field(default_factory=dict)
    pipeline: Mapping[str, str] = field(default_factory=dict)
    """Those among its variables that describe the plugins before it."""

    @property
    def variables(self) -> Mapping[str, str]:
        return self.settings.variables

    def config(self) -> dict[str, Any]:
        if not self.plugin.type.is_singer:
            return self.settings.flat()
        # A mapping reaches its mapper as written, with its nulls and its dotted stream names.
        return {**self.settings.config(), **self.mapping}

    def secrets(self) -> Iterator[str]:
        yield from self.settings.secrets
        yield from secrets_in(self.declared_variables, whole=False)

    def process_variables(self) -> dict[str, str]:
        return {**self.variables, **self.settings.as_variables(), **self.declared_variables}

    def pipeline_variables(self) -> dict[str, str]:
        """What the plugins after it in a pipeline are told about it."""
        return {**identity_variables(self.plugin), **self.settings.as_variables()}


def identity_variables(plugin: Plugin) -> dict[str, str]:
    facts = {
        "name": plugin.name,
        "namespace": plugin.namespace,
        "variant": plugin.definition.variant or "default",
    }
    return {variable_name("meltano", plugin.type.singular, k): v for k, v in facts.items()}


_OWNER = "the project"


class ProjectLevel:
    """The project's own settings and variables, which lie below those of every plugin."""

    def __init__(
        self,
        project: MeltanoProject,
        environment: Environment | None,
        inputs: Inputs,
        expander: Expander,
    ) -> None:
        self.expander = expander
        self.system_directory = Path(
            project.root, inputs.shell.get("MELTANO_SYS_DIR_ROOT") or ".meltano"
        ).resolve()
        outside = unlocated(
            {
                **inputs.shell,
                **inputs.forced_env,
                "MELTANO_PROJECT_ROOT": str(project.root),
                "MELTANO_ENVIRONMENT": environment.name if environment else "",
                "MELTANO_SYS_DIR_ROOT": str(self.system_directory),
                "MELTANO_USER_AGENT": "Meltano",
            }
        )
        root_env = expander.expand_env(project.env, {**inputs.dotenv, **outside})
        self._variables = {**outside, **root_env, **unlocated(inputs.forced_env)}
        names = partial(sources.variables_read, prefixes=["meltano"], aliases=True)
        self.settings = Settings(
            owner=_OWNER,
            definitions={setting.name: setting for setting in PROJECT_SETTINGS},
            layers=[
                sources.values_layer(Store.OVERRIDE, unlocated(inputs.options), _OWNER),
                sources.variables_layer(Store.ENV, self._variables, names),
                sources.variables_layer(Store.DOTENV, inputs.dotenv, names),
                sources.values_layer(Store.FILE, project.settings, _OWNER),
                sources.default_layer,
            ],
            variables=values_of({**inputs.dotenv, **self._variables}),
            read_names=names,
            write_prefixes=["meltano"],
            expander=expander,
        )

    @cached_property
    def variables(self) -> Mapping[str, Written]:
        """The shell, the root `env` and the settings, without .env, which lies below them all."""
        return {**self._variables, **unlocated(self.settings.as_variables())}


Variables = Mapping[str, Written]


class Resolver:
    """The settings of one project in one environment. `warnings` grows as they are resolved."""

    def __init__(
        self,
        project: MeltanoProject,
        environment: Environment | None,
        inputs: Inputs,
        stored: Callable[[Plugin], Mapping[str, Any]] = lambda _: {},
        *,
        heeds_strict_mode: bool = True,
    ) -> None:
        self.project = project
        self.environment = environment
        self.inputs = inputs
        self.warnings: dict[Problem, None] = {}
        self._stored = stored
        self._heeds_strict_mode = heeds_strict_mode
        self._lenient = ProjectLevel(project, environment, inputs, Expander(self.warnings))
        self.system_directory = self._lenient.system_directory

    @property
    def settings(self) -> Settings:
        """The project's own."""
        return self._level.settings

    @property
    def default_environment(self) -> Any:
        """The default environment's name, which is known even in strict mode with secrets unset."""
        return self._lenient.settings["default_environment"]

    def plugin(self, plugin: Plugin, pipeline: Mapping[str, str] | None = None) -> ResolvedPlugin:
        """Resolve a plugin. `pipeline` has the variables that describe the plugins before it."""
        plugin.raise_if_broken()
        resolved = self._resolved(plugin, pipeline or {})
        name = plugin.active_mapping
        if name is None:
            return resolved
        written, config = plugin.mappings[name], {}
        for key, value in written.items():
            label = f"'{key}' of the mapping '{name}'"
            subject = Subject(label, where_in(written, key), key, plugin.is_sensitive(key))
            config[key] = self.expand(value, resolved.variables, subject)
        return replace(resolved, mapping=config)

    def mapping(self, mapping: PluginMapping, extractor: ResolvedPlugin) -> ResolvedPlugin:
        return self.plugin(mapping.as_plugin(), extractor.pipeline_variables())

    def in_environment(self, plugin: Plugin) -> Configuration:
        """What the active environment sets for a plugin."""
        return self.environment.configuration(plugin) if self.environment else Configuration()

    def written(self, plugin: Plugin) -> dict[str, Any]:
        """What the project's files set for a plugin, unexpanded. It never fails."""
        values: dict[str, Any] = {}
        for member in plugin.lineage():
            for configuration in (self.in_environment(member), member.configuration):
                for name, written in configuration.values.items():
                    if written.value is not None or sources.is_stream_map_entry(name):
                        values.setdefault(name, written.value)
        return values

    def expand(self, value: Any, variables: Mapping[str, str], subject: Subject) -> Any:
        return self._level.expander.expand(value, variables, subject)

    def state_id_suffix(self) -> str | None:
        if not (self.environment and self.environment.state_id_suffix):
            return None
        variables = values_of({**self.inputs.dotenv, **self._level.variables})
        subject = Subject("state_id_suffix", self.environment.location)
        return str(self.expand(self.environment.state_id_suffix, variables, subject))

    def state_backend(self) -> dict[str, Any]:
        values = [v for v in self.settings.values() if v.setting.name.startswith("state_backend.")]
        backend = nest({v.setting.name: v.value for v in values if v.value is not None})
        return dict(backend["state_backend"])

    def secrets(self) -> set[str]:
        """The secrets of every plugin, since each is handed the variables that hold the others'."""
        quiet = Resolver(self.project, self.environment, self.inputs, heeds_strict_mode=False)
        found = set(quiet.settings.secrets)
        for variables in (self.inputs.dotenv, quiet._level.variables):
            found.update(secrets_in(values_of(variables), whole=False))
        for plugin in self.project.plugins:
            found.update(quiet._resolved(plugin, {}).secrets())
        return found

    @cached_property
    def _level(self) -> ProjectLevel:
        """The project's level, made strict if its own settings, or its `env`, say so."""
        if not (self._heeds_strict_mode and self._lenient.settings["ff.strict_env_var_mode"]):
            return self._lenient
        strict = Expander(self.warnings, is_strict=True)
        return ProjectLevel(self.project, self.environment, self.inputs, strict)

    def _resolved(self, plugin: Plugin, pipeline: Mapping[str, str]) -> ResolvedPlugin:
        dotenv = self.inputs.dotenv
        shared = {**self._level.variables, **unlocated({**pipeline, **identity_variables(plugin)})}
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
        settings = Settings(
            owner=str(plugin),
            definitions=self._definitions(plugin),
            layers=layers,
            variables=values_of({**dotenv, **variables}),
            read_names=_read_names(plugin),
            write_prefixes=[*plugin.variable_prefixes, f"meltano_{plugin.type.verb}"],
            expander=self._level.expander,
            location=plugin.location,
        )
        return ResolvedPlugin(plugin, settings, values_of(declared), pipeline=pipeline)

    def _declared_env(self, plugin: Plugin, below: Variables) -> Variables:
        """The variables from each `env`. The plugin's sees the environment's, yet yields to it."""
        expand = self._level.expander.expand_env
        of_environment = expand(self.environment.env if self.environment else YamlMap(), below)
        of_plugin = expand(plugin.configuration.env, {**below, **of_environment})
        of_both = expand(self.in_environment(plugin).env, {**below, **of_environment, **of_plugin})
        return {**of_plugin, **of_environment, **of_both, **unlocated(self.inputs.forced_env)}

    def _layers(self, plugin: Plugin, variables: Variables) -> list[Layer]:
        owner, names = str(plugin), _read_names(plugin)
        return [
            sources.values_layer(Store.OVERRIDE, self._forced(plugin), owner),
            sources.variables_layer(Store.ENV, variables, names),
            sources.variables_layer(Store.DOTENV, self.inputs.dotenv, names),
            sources.values_layer(Store.ENVIRONMENT, self.in_environment(plugin).values, owner),
            sources.values_layer(Store.FILE, plugin.configuration.values, owner),
            sources.database_layer(lambda: self._stored(plugin)),
        ]

    def _definitions(self, plugin: Plugin) -> dict[str, Setting]:
        """The declared settings, and a custom one for each other key that is given a value."""
        definitions = {setting.name: setting for setting in plugin.settings}
        for member in reversed(list(plugin.lineage())):
            given = (member.configuration.values, self.in_environment(member).values)
            for values in (*given, self._forced(member)):
                for name, written in values.items():
                    if name not in definitions:
                        definitions[name] = Setting(name, kind_of(written.value), custom=True)
        for name in filter(plugin.is_sensitive, definitions):
            definitions[name] = replace(definitions[name], sensitive=True)
        return definitions

    def _forced(self, plugin: Plugin) -> Mapping[str, Written]:
        return dict(flatten(self.inputs.forced_settings.get(plugin.name, {})))


def _read_names(plugin: Plugin) -> Callable[[Setting], list[str]]:
    prefixes = [plugin.name, plugin.namespace]
    return partial(sources.variables_read, prefixes=prefixes, aliases=not plugin.inherits)
