"""Changing settings, for `config set`, `unset` and `reset`: each value goes to its own store."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, Problem, did_you_mean, suggest
from meltano_dagster.masking.secrets import inner_secrets, looks_secret
from meltano_dagster.operations.editing import Entry, edit_file, edit_plugin
from meltano_dagster.project.dotenv import remove_variables, write_variables
from meltano_dagster.project.keys import fill, is_too_deep, is_within, split_name, variable_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.plugin_reader import PLUGIN_KEYS
from meltano_dagster.project.setting import Kind, Setting
from meltano_dagster.runtime.rotation import Credentials
from meltano_dagster.runtime.workspace import Workspace, settings_namespace
from meltano_dagster.settings.casting import as_text, cast, post_process
from meltano_dagster.settings.expansion import expand, references, without_references
from meltano_dagster.settings.sources import Found, Store
from meltano_dagster.settings.values import Settings

_SWITCH_OR_COUNT = r"(?i)true|false|\d{1,4}"  # As of `use_token` and `max_tokens`.
_WRITABLE = (Store.DOTENV, Store.ENVIRONMENT, Store.FILE, Store.DATABASE)


class Configurator(Struct, frozen=True, dict=True):
    """An editor of the settings of a plugin or, with none, of the project.

    Where `store` is None, it chooses the one that fits the setting.
    """

    workspace: Workspace
    plugin: Plugin | None

    @cached_property
    def settings(self) -> Settings:
        """The settings as the user gives them."""
        resolver = self.workspace.resolver
        return resolver.plugin(self.plugin).settings if self.plugin else resolver.settings

    @cached_property
    def current_settings(self) -> Settings:
        """The settings as a run would get them, with the tokens that the plugin has rotated."""
        if self.plugin is None:
            return self.settings
        return self._credentials(self.plugin).current().settings

    def set(self, name: str, text: str, store: Store | None = None) -> tuple[Store, list[str]]:
        """Set a value. Return its store, and the variables of .env that got the secrets in it."""
        _check_name(name)
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise ConfigurationError("The value is not UTF-8 text.", "Encode it, as Base64 say.")
        self._refuse_mapping()
        setting = self.settings.definition(name)
        if setting is None and (secret := self._secret_object_around(name)):
            return self._set_inside(secret, name, text, store), []
        if setting is None and self.plugin is None:
            raise ConfigurationError(
                f"The project has no setting '{name}'.", suggest(name, self.settings.definitions)
            )
        chosen = self._own(store) or self._fitting_store(setting)
        value = self._cast(setting, text, chosen) if setting else text
        secrets: dict[str, str] = {}
        if store is None and chosen.is_expanded:
            value = self._with_references(name, value, secrets)
        if secrets:
            self.workspace.raise_if_readonly()
            write_variables(self.workspace.dotenv_path, secrets)
        self._write(chosen, setting, name, value)
        return chosen, list(secrets)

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

    def doubt_about(self, name: str) -> Problem | None:
        """The warning for a name that is not declared, and so may be a slip."""
        definitions = self.settings.definitions.values()
        setting = self.settings.definition(name)
        if setting and not setting.custom:
            return None
        root = split_name(name)[0]
        if any(split_name(known)[0] == root for s in definitions for known in s.names):
            return None
        hint = did_you_mean(name, self.settings.definitions)
        return Problem(
            f"'{name}' is not a setting that {self.settings.owner} declares.",
            hint,
            code="undeclared-setting",
        )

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
        """The store that is meant: with an active environment, meltano.yml means its entry."""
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
                f"The setting '{setting.name}' of {self.settings.owner} must be {error}.",
                code="setting",
            ) from None
        return value

    def _with_references(self, name: str, value: Any, secrets: dict[str, str]) -> Any:
        """The value with a reference in place of each text that holds a secret.

        The setting's own variable would not do: it beats every environment, and sets no key that
        nothing declares.
        """
        if isinstance(value, Mapping):
            return {k: self._with_references(f"{name}.{k}", v, secrets) for k, v in value.items()}
        if isinstance(value, list):
            return [self._with_references(f"{name}_{i}", v, secrets) for i, v in enumerate(value)]
        is_text = isinstance(value, str) and value and not _is_reference(value)
        if not is_text or name.startswith(("_", "stream_maps.")):
            return value
        is_named = looks_secret(name) and not re.fullmatch(_SWITCH_OR_COUNT, value)
        if not (is_named or any(inner_secrets(value))):
            return value
        variable = variable_name(self._secrets_prefix, name)
        secrets[variable] = value if references(value) else expand(value, {}, lambda _: None)
        return f"${{{variable}}}"

    @property
    def _secrets_prefix(self) -> str:
        if self.plugin is None:
            return variable_name("secret", "meltano")
        return variable_name("secret", self.workspace.environment_name or "", self.plugin.name)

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
        stores = [self._own(only) or only] if only else _WRITABLE
        variables = [
            v for each in settings for v in self._variables(each) if Store.DOTENV in stores
        ]
        prefix = f"{self._secrets_prefix}_"
        names = [name for setting in settings for name in setting.names]
        if Store.DATABASE in stores and self.plugin:
            with suppress(ConfigurationError):  # A wrong value must not keep itself in place.
                self._credentials(self.plugin).forget(names, shared_too=only is Store.DATABASE)
        written = {store: self._written(store, names) for store in stores if store.is_expanded}
        variables += [
            name for name in references(list(written.values())) if name.startswith(prefix)
        ]
        if self.workspace.resolver.inputs.dotenv.keys() & variables:
            self.workspace.raise_if_readonly()
            remove_variables(self.workspace.dotenv_path, variables)
        for store, values in written.items():
            if values:
                with self._entry(store) as entry:
                    for path in self._paths(entry, names):
                        entry.remove(path)
        if Store.DATABASE in stores and self.plugin:
            stored = self.workspace.storage.plugin_settings
            namespace = settings_namespace(self.plugin)
            for name in stored.read(namespace).keys() & names:
                stored.remove(namespace, name)

    def _written(self, store: Store, names: Sequence[str]) -> dict[str, Any]:
        """What a place in meltano.yml holds under these names."""
        if self.plugin is None:
            written = self.workspace.project.settings if store is Store.FILE else {}
        elif store is Store.FILE:
            written = dict(self.plugin.configuration.values)
        else:
            written = dict(self.workspace.resolver.in_environment(self.plugin).values)
        return {name: written[name].value for name in names if name in written}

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
        """Set a key inside a secret object, so that it stays out of meltano.yml."""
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


def _is_reference(text: str) -> bool:
    """Whether a text refers to a variable on purpose. A password may have `$Q7` in it by chance."""
    return any(
        re.search(rf"\$\{{{name}\}}|(?<![^\s:=/])\${name}(?![^\s@/;&])", text)
        for name in references(text)
    )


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
