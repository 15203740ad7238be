"""The reader of `plugins`, which joins each entry with its lock file or its parent."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, Location, Problem, Warn, did_you_mean
from meltano_dagster.files import read_json
from meltano_dagster.project.annotations import Annotations, read_annotations
from meltano_dagster.project.fields import ASTRAY, ASTRAY_IN_A_LOADER, Fields
from meltano_dagster.project.keys import Written, flatten
from meltano_dagster.project.plugin import (
    Configuration,
    DefinitionName,
    Plugin,
    PluginCommand,
    PluginType,
)
from meltano_dagster.project.setting import Kind, Setting, kind_of, read_setting

_LOG_PARSER = Setting("_log_parser", default="singer-sdk")

EXTRAS: Mapping[PluginType, tuple[Setting, ...]] = {
    PluginType.EXTRACTORS: (
        _LOG_PARSER,
        Setting("_catalog"),
        Setting("_state"),
        Setting("_load_schema", default="$MELTANO_EXTRACTOR_NAMESPACE"),
        Setting("_select", Kind.ARRAY, ["*.*"]),
        Setting("_metadata", Kind.OBJECT, {}, aliases=("metadata",), processor="nest_object"),
        Setting("_schema", Kind.OBJECT, {}, processor="nest_object"),
        Setting("_select_filter", Kind.ARRAY, []),
        Setting("_use_cached_catalog", Kind.BOOLEAN, False),
    ),
    PluginType.LOADERS: (_LOG_PARSER, Setting("_dialect", default="$MELTANO_LOADER_NAMESPACE")),
    PluginType.MAPPERS: (_LOG_PARSER,),
    PluginType.TRANSFORMS: (
        Setting("_package_name", default="$MELTANO_TRANSFORM_NAMESPACE"),
        Setting("_vars", Kind.OBJECT, {}),
    ),
    PluginType.FILES: (Setting("_update", Kind.OBJECT, {}, aliases=("update",)),),
}


def extra_keys(plugin_type: PluginType) -> list[str]:
    """The keys under which meltano.yml holds a type's extras."""
    keys = [setting.name[1:] for setting in EXTRAS.get(plugin_type, ())]
    return [*keys, "target_schema"] if plugin_type is PluginType.LOADERS else keys


# These name a variant by its role, which only the Hub can turn into a name.
UNNAMED_VARIANTS = (None, "default", "original")


def find_lock(root: Path, definition: DefinitionName) -> Path | None:
    """The variant's lock file. With no variant, the one that names none, or else the only one."""
    directory = root / "plugins" / definition.type.value
    suffix = f"--{definition.variant}" if definition.variant else ""
    exact = directory / f"{definition.name}{suffix}.lock"
    if exact.is_file():
        return exact
    if definition.variant not in UNNAMED_VARIANTS:
        return None
    if (unnamed := directory / f"{definition.name}.lock").is_file():
        return unnamed
    variants = [
        path
        for path in directory.glob("*--*.lock")
        if path.stem.rpartition("--")[0] == definition.name
    ]
    return variants[0] if len(variants) == 1 else None


MAX_PARENTS = 100

# Any other key of an entry is an extra.
PLUGIN_KEYS = (
    *("name", "inherit_from", "namespace", "variant", "pip_url", "python", "executable"),
    *("capabilities", "settings", "settings_group_validation", "commands", "requires"),
    *("config", "env", "mappings", "annotations", "plugin_type", "requires_meltano"),
    *("label", "description", "docs", "repo", "logo_url", "hidden", "supported_python_versions"),
)


class PluginReader:
    """The reader of one type's plugins. A fault in one marks it and its children, and no other."""

    def __init__(
        self,
        root: Path,
        plugin_type: PluginType,
        entries: Mapping[str, Fields],
        annotations: Annotations,
        warn: Warn,
    ) -> None:
        self._root = root
        self._type = plugin_type
        self._entries = entries
        self._annotations = annotations
        self._warn = warn
        self._plugins: dict[str, Plugin] = {}
        self._packages: dict[str, tuple[str | None, str | None]] = {}

    def plugins(self) -> list[Plugin]:
        return [self._plugin(name, ()) for name in self._entries]

    def _plugin(self, name: str, children: tuple[str, ...]) -> Plugin:
        if name not in self._plugins:
            entry = self._entries[name]
            try:
                plugin = self._overlay(self._base(name, entry, children), entry)
            except ConfigurationError as error:
                plugin = replace(
                    self._blank(DefinitionName(self._type, name)),
                    location=entry.location,
                    problem=error.problem,
                )
            self._plugins[name] = plugin
        return self._plugins[name]

    def _base(self, name: str, entry: Fields, children: tuple[str, ...]) -> Plugin:
        """What the entry builds on: a parent, a lock file, or for a custom plugin nothing."""
        source = entry.text("inherit_from") or name
        definition = DefinitionName(self._type, source, entry.text("variant"))
        if source == name and "namespace" in entry:
            namespace = entry.required_text("namespace")
            return replace(self._blank(definition), namespace=namespace, is_custom=True)
        lock = find_lock(self._root, definition)
        # With a variant of its own, Meltano passes over the parent and goes to the lock file.
        if source != name and source in self._entries:
            parent = self._parent(source, entry, (*children, name))
            if not definition.variant or (parent.is_custom and not lock):
                return replace(parent, parent=parent)
        if lock:
            return self._locked(
                Fields(read_json(lock), "the lock file", Location(lock)), definition
            )
        near_name = did_you_mean(source, self._entries) if source != name else None
        hint = "Run `meltano-dagster lock` to fetch it or, for a custom plugin, add a `namespace`."
        problem = Problem(
            f"The {self._type.noun} '{name}' has no definition: no lock file in "
            f"plugins/{self._type.value} describes '{source}'.",
            f"{near_name} {hint}" if near_name else hint,
            entry.location,
            code="unlocked",
        )
        return replace(self._blank(definition), problem=problem, lacks_lock=True)

    def _parent(self, source: str, entry: Fields, children: tuple[str, ...]) -> Plugin:
        if source in children:
            raise ConfigurationError(
                f"Plugins inherit from each other in a circle: {' -> '.join([*children, source])}.",
                "Remove one of these `inherit_from` keys.",
                entry.where("inherit_from"),
            )
        if len(children) <= MAX_PARENTS:
            parent = self._plugin(source, children)
            if sum(1 for _ in parent.lineage()) <= MAX_PARENTS:
                return parent
        raise ConfigurationError(
            f"The chain of `inherit_from` is longer than the limit of {MAX_PARENTS}.",
            location=entry.where("inherit_from"),
        )

    def _blank(self, definition: DefinitionName) -> Plugin:
        return Plugin(
            type=self._type,
            name=definition.name,
            namespace=definition.name.replace("-", "_"),
            executable=definition.name,
            definition=definition,
            directory_name=definition.name,
            settings=EXTRAS.get(self._type, ()),
            annotations=self._annotations,
        )

    def _locked(self, lock: Fields, definition: DefinitionName) -> Plugin:
        """The plugin that a lock file describes. Its extras are defaults."""
        definition = replace(definition, variant=lock.text("variant") or definition.variant)
        plugin = _described(self._blank(definition), lock)
        settings = {setting.name: setting for setting in plugin.settings}
        for name, written in _extras(lock).items():
            if written.value is not None:
                known = settings.get(name, Setting(name, kind_of(written.value)))
                settings[name] = replace(known, default=written.value)
        namespace = lock.text("namespace") or plugin.namespace
        return replace(
            plugin,
            namespace=namespace,
            settings=tuple(settings.values()),
            variable_prefixes=(plugin.name, namespace),
        )

    def _overlay(self, base: Plugin, entry: Fields) -> Plugin:
        name = entry.required_text("name")
        inherits = name != base.name
        plugin = _described(base, entry)
        usual_namespace = name.replace("-", "_") if inherits else base.namespace
        namespace = entry.text("namespace") or usual_namespace
        declared = [setting.name[1:] for setting in base.settings if setting.is_extra]
        known = [*PLUGIN_KEYS, *extra_keys(self._type), *declared]
        astray = ASTRAY_IN_A_LOADER if self._type is PluginType.LOADERS else ASTRAY
        for problem in entry.unknown_keys(known, astray):
            self._warn(problem)
        return replace(
            plugin,
            name=name,
            namespace=namespace,
            location=entry.location,
            inherits=inherits,
            directory_name=base.directory_name if self._shares(plugin, base) else name,
            variable_prefixes=tuple(dict.fromkeys((name, namespace, *base.variable_prefixes))),
            configuration=read_configuration(entry),
            mappings=_mappings(entry),
            annotations=read_annotations(entry, self._type.value, base.annotations, self._warn),
        )

    def _shares(self, plugin: Plugin, base: Plugin) -> bool:
        """Whether a plugin can use the virtual environment of what it builds on."""
        package = (plugin.pip_url, plugin.python)
        if package != (base.pip_url, base.python):
            return False
        if base.parent:
            return True
        # Two variants of one definition must not take turns at reinstalling in one folder.
        is_free = base.name not in self._entries
        return is_free and self._packages.setdefault(base.name, package) == package


def read_configuration(entry: Fields) -> Configuration:
    values = dict(flatten(entry.section("config").data)) | _extras(entry)
    return Configuration(values, entry.variables(), entry.location)


def _extras(entry: Fields) -> dict[str, Written]:
    return dict(flatten(entry.without(PLUGIN_KEYS), prefix="_"))


def _described(base: Plugin, fields: Fields) -> Plugin:
    """The base with a definition laid over it. Settings, commands and requirements add up."""
    own = [read_setting(entry) for entry in fields.entries("settings", "setting")]
    replaced = {setting.name for setting in own}
    groups = Fields(
        {str(i): group for i, group in enumerate(fields.items("settings_group_validation"))},
        f"'settings_group_validation' of {fields.what}",
        fields.where("settings_group_validation"),
    )
    capabilities = frozenset(fields.texts("capabilities"))
    required = tuple(groups.texts(key) for key in groups.data)
    python = fields.text("python")
    if python == "3.1":  # YAML reads an unquoted 3.10 as the number 3.1.
        python = "3.10"
    return replace(
        base,
        executable=fields.text("executable") or base.executable,
        pip_url=fields.text("pip_url") if "pip_url" in fields else base.pip_url,
        python=python or base.python,
        description=fields.text("description") or base.description,
        capabilities=capabilities if "capabilities" in fields else base.capabilities,
        required_groups=required if "settings_group_validation" in fields else base.required_groups,
        settings=(*(setting for setting in base.settings if setting.name not in replaced), *own),
        commands={**base.commands, **_commands(fields.section("commands"))},
        requires=(*base.requires, *_requirements(fields.section("requires"))),
    )


def _commands(section: Fields) -> dict[str, PluginCommand]:
    commands = {}
    for name, value in section.data.items():
        if isinstance(value, Mapping):
            fields = section.section(name)
            commands[name] = PluginCommand(
                fields.text("args") or "", fields.text("executable"), fields.text("description")
            )
        else:
            commands[name] = PluginCommand(section.text(name) or "")
    return commands


def _requirements(section: Fields) -> list[DefinitionName]:
    return [
        DefinitionName(plugin_type, entry.required_text("name"), entry.text("variant"))
        for plugin_type in PluginType
        for entry in section.entries(plugin_type.value, "required plugin")
    ]


def _mappings(entry: Fields) -> dict[str, Mapping[str, Any]]:
    mappings: dict[str, Mapping[str, Any]] = {}
    for mapping in entry.entries("mappings", "mapping"):
        name = mapping.required_text("name")
        # A misspelt `config` would leave the mapping empty, and personal data unmasked.
        for problem in mapping.unknown_keys(["name", "config", "description", "annotations"]):
            if "config" not in mapping:
                raise ConfigurationError.of(problem)
        if name in mappings:
            raise ConfigurationError(
                f"The mapping '{name}' is defined twice.", "Rename one.", mapping.location
            )
        mappings[name] = mapping.section("config").data
    return mappings
