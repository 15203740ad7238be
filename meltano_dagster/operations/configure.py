"""Changing settings, for `config set`, `unset` and `reset`: each value goes to its own store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meltano_dagster.errors import ConfigurationError, Problem, did_you_mean, suggest
from meltano_dagster.masking.secrets import looks_secret
from meltano_dagster.operations.editing import Entry, edit_file, edit_plugin
from meltano_dagster.project.dotenv import remove_variables, write_variables
from meltano_dagster.project.keys import fill, is_too_deep, is_within, split_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.plugin_reader import PLUGIN_KEYS
from meltano_dagster.project.setting import Kind, Setting
from meltano_dagster.runtime.rotation import Credentials
from meltano_dagster.runtime.workspace import Workspace, settings_namespace
from meltano_dagster.settings.casting import as_text, cast, post_process
from meltano_dagster.settings.expansion import without_references
from meltano_dagster.settings.sources import Found, Store
from meltano_dagster.settings.values import Settings

_WRITABLE = (Store.DOTENV, Store.ENVIRONMENT, Store.FILE, Store.DATABASE)


@dataclass(frozen=True)
class Configurator:
    """An editor of the settings of a plugin or, with none, of the project.

    Where `store` is None, it chooses the one that fits the setting.
    """

    workspace: Workspace
    plugin: Plugin | None

    @cached_property
    def settings(self) -> Settings:
        """As the user gives them."""
        resolver = self.workspace.resolver
        return resolver.plugin(self.plugin).settings if self.plugin else resolver.settings

    @cached_property
    def current_settings(self) -> Settings:
        """As a run would get them, with the tokens that the plugin has rotated."""
        if self.plugin is None:
            return self.settings
        return self._credentials(self.plugin).current().settings

    def set(self, name: str, text: str, store: Store | None = None) -> Store:
        """Return the store that the value went to."""
        _check_name(name)
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise ConfigurationError("The value is not UTF-8 text.", "Encode it, as Base64 say.")
        self._refuse_mapping()
        setting = self.settings.definition(name)
        if setting is None and (secret := self._secret_object_around(name)):
            return self._set_inside(secret, name, text, store)
        if setting is None and self.plugin is None:
            raise ConfigurationError(
                f"The project has no setting '{name}'.", suggest(name, self.settings.definitions)
            )
        store = self._own(store) or self._fitting_store(setting)
        value = self._cast(setting, text, store) if setting else text
        self._write(store, setting, name, value)
        return store

    def unset(self, name: str, store: Store | None = None) -> None:
        setting = self.settings.definition(name) or Setting(name)
        inside = [s for s in self.settings.definitions.values() if s.name.startswith(f"{name}.")]
        self._remove([setting, *inside], store)

    def reset(self, store: Store | None = None) -> None:
        self._remove(list(self.settings.definitions.values()), store)

    def shadow_of(self, name: str, store: Store) -> Found | None:
        """What still comes before `store` for a setting, and so hides the value there."""
        settings = self.current_settings
        setting = settings.definition(name)
        found = next(settings.candidates(setting), None) if setting else None
        is_above = found and not found.parent and found.store.rank < store.rank
        return found if is_above else None

    def doubt_about(self, name: str, text: str | None = None) -> Problem | None:
        """What may be a slip in setting, or with no text unsetting, a name that is not declared."""
        definitions = self.settings.definitions.values()
        setting = self.settings.definition(name)
        if setting and not setting.custom:
            return None
        owner = self.settings.owner
        is_declared = self._secret_object_around(name) or (setting and setting.sensitive)
        if text and looks_secret(name) and without_references(text) == text and not is_declared:
            return Problem(
                f"'{name}' looks like a secret, but {owner} does not declare it as one.",
                "To keep it in .env, declare it under `settings` with `sensitive: true`.",
            )
        root = split_name(name)[0]
        if any(split_name(known)[0] == root for s in definitions for known in s.names):
            return None
        hint = did_you_mean(name, self.settings.definitions)
        return Problem(f"'{name}' is not a setting that {owner} declares.", hint)

    def _credentials(self, plugin: Plugin) -> Credentials:
        return Credentials(self.workspace, self.workspace.resolver.plugin(plugin))

    def _refuse_mapping(self) -> None:
        if self.plugin and self.plugin.active_mapping:
            raise ConfigurationError(
                f"'{self.plugin.active_mapping}' is a mapping, which `config` only shows.",
                "Edit it under the mapper's `mappings`.",
                self.plugin.location,
            )

    def _own(self, store: Store | None) -> Store | None:
        """A plugin's place in meltano.yml is in the environment, when one is active."""
        if store is Store.DATABASE and self.plugin is None:
            raise ConfigurationError(
                "The project's own settings cannot be kept in the system database.",
                "Use --store=meltano_yml or --store=dotenv.",
            )
        in_environment = self.plugin and self.workspace.environment_name
        return Store.ENVIRONMENT if store is Store.FILE and in_environment else store

    def _fitting_store(self, setting: Setting | None) -> Store:
        if self.plugin and self.workspace.resolver.settings["project_readonly"]:
            return Store.DATABASE
        if setting and (setting.sensitive or setting.env_specific):
            return Store.DOTENV
        return self._own(Store.FILE) or Store.FILE

    def _cast(self, setting: Setting, text: str, store: Store) -> Any:
        try:
            value = cast(setting, text)
            post_process(setting, value)
        except ValueError as error:
            if store.is_expanded and without_references(text) != text:
                return text  # It is cast when it is read, once its variables are known.
            raise ConfigurationError(
                f"The setting '{setting.name}' of {self.settings.owner} must be {error}."
            ) from None
        return value

    def _write(self, store: Store, setting: Setting | None, name: str, value: Any) -> None:
        if store in (Store.ENVIRONMENT, Store.FILE):
            with self._entry(store) as entry:
                written = self._paths(entry, setting.names if setting else [name])
                new = new_path(name, of_plugin=self.plugin is not None)
                same = next((path for path, key in written.items() if key == name), new)
                entry.set(same, value)
                for path in written:
                    if path[: len(same)] != same:
                        entry.remove(path)
        elif setting is None:
            raise ConfigurationError(
                f"The {self.plugin} declares no setting '{name}', so a value in "
                f"{store.value} would never be read.",
                "Declare it under the plugin's `settings`, or keep it in meltano.yml.",
            )
        elif store is Store.DOTENV:
            self.workspace.raise_if_readonly()
            first, *others = self._variables(setting)
            write_variables(self.workspace.dotenv_path, {first: as_text(setting, value)})
            remove_variables(self.workspace.dotenv_path, others)
        elif self.plugin:
            self.workspace.storage.plugin_settings.write(
                settings_namespace(self.plugin), setting.name, value
            )

    def _remove(self, settings: Sequence[Setting], only: Store | None) -> None:
        self._refuse_mapping()
        stores = [self._own(only)] if only else _WRITABLE
        variables = [name for setting in settings for name in self._variables(setting)]
        names = [name for setting in settings for name in setting.names]
        if Store.DATABASE in stores and self.plugin:
            with suppress(ConfigurationError):  # A wrong value must not keep itself in place.
                self._credentials(self.plugin).forget(names, shared_too=only is Store.DATABASE)
        if Store.DOTENV in stores and self.workspace.resolver.inputs.dotenv.keys() & variables:
            self.workspace.raise_if_readonly()
            remove_variables(self.workspace.dotenv_path, variables)
        for store in (Store.ENVIRONMENT, Store.FILE):
            if store in stores and self._holds_any(store, names):
                with self._entry(store) as entry:
                    for path in self._paths(entry, names):
                        entry.remove(path)
        if Store.DATABASE in stores and self.plugin:
            stored = self.workspace.storage.plugin_settings
            namespace = settings_namespace(self.plugin)
            for name in stored.read(namespace).keys() & names:
                stored.remove(namespace, name)

    def _holds_any(self, store: Store, names: Sequence[str]) -> bool:
        if self.plugin is None:
            written = self.workspace.project.settings if store is Store.FILE else {}
        elif store is Store.FILE:
            written = dict(self.plugin.configuration.values)
        else:
            written = dict(self.workspace.resolver.in_environment(self.plugin).values)
        return not written.keys().isdisjoint(names)

    def _entry(self, store: Store) -> AbstractContextManager[Entry]:
        if self.plugin is None:
            return edit_file(self.workspace)
        return edit_plugin(self.workspace, self.plugin, in_environment=store is Store.ENVIRONMENT)

    def _paths(self, entry: Entry, names: Sequence[str]) -> dict[KeyPath, str]:
        return written_paths(entry.get(), names, of_plugin=self.plugin is not None)

    def _variables(self, setting: Setting) -> list[str]:
        return [name.removeprefix("!") for name in self.settings.read_names(setting)]

    def _secret_object_around(self, name: str) -> Setting | None:
        objects = [s for s in self.settings.definitions.values() if s.kind is Kind.OBJECT]
        return next((s for s in objects if s.sensitive and name.startswith(f"{s.name}.")), None)

    def _set_inside(self, secret: Setting, name: str, text: str, store: Store | None) -> Store:
        """A new key of a secret object joins the object, so that it stays out of meltano.yml."""
        store = self._own(store) or self._fitting_store(secret)
        if store.is_expanded:
            self._write(store, None, name, text)
            return store
        held = next((c for c in self.settings.candidates(secret) if c.store is store), None)
        whole: dict[str, Any] = {}
        fill(whole, split_name(name[len(secret.name) + 1 :]), text)
        for key, value in (cast(secret, held.value) if held else {}).items():
            fill(whole, [key], value)
        self._write(store, secret, secret.name, whole)
        return store


def _check_name(name: str) -> None:
    if not (name.isprintable() and all(split_name(name))) or is_too_deep(name, None):
        raise ConfigurationError(
            f"{name[:80]!r} cannot be the name of a setting.",
            "Write visible text, with one dot between the parts of a nested key.",
        )


KeyPath = tuple[str, ...]


def new_path(name: str, *, of_plugin: bool) -> KeyPath:
    path = tuple(split_name(name))
    if not of_plugin:
        return path
    if name.startswith("_") and path[0][1:] not in PLUGIN_KEYS:
        return (path[0][1:], *path[1:])
    return ("config", *path)


def written_paths(
    entry: Mapping[str, Any], names: Sequence[str], *, of_plugin: bool
) -> dict[KeyPath, str]:
    """The dotted name at each path where one of these settings, or a key inside one, stands."""

    def walk(node: Any, path: KeyPath, name: str) -> Iterator[tuple[KeyPath, str]]:
        if is_within(name, names):
            yield path, name
        elif isinstance(node, Mapping):
            for key, child in node.items():
                yield from walk(child, (*path, key), f"{name}.{key}")

    found: dict[KeyPath, str] = {}
    for key, value in entry.items():
        if not of_plugin:
            found.update(walk(value, (key,), key))
        elif key not in PLUGIN_KEYS:
            found.update(walk(value, (key,), f"_{key}"))
    for key, value in (entry.get("config") or {}).items() if of_plugin else ():
        found.update(walk(value, ("config", key), key))
    return found
