"""The settings of one plugin, or of the project, resolved as they are asked for."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import field
from msgspec.structs import replace

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.masking.secrets import HIDDEN, is_named_secret, is_secret, redact, secrets_in
from meltano_dagster.project.keys import nest, split_name, unescape
from meltano_dagster.project.setting import Kind, Setting
from meltano_dagster.settings.casting import as_text, cast, post_process
from meltano_dagster.settings.expansion import Expander, Subject, expand, references
from meltano_dagster.settings.sources import (
    Found,
    Layer,
    Store,
    is_stream_map_entry,
    variables_written,
)


class Value(Confidential, frozen=True):
    """A setting's value and its source. An object that is written key by key has `parts`."""

    setting: Setting
    value: Any
    source: Found | None
    parts: Mapping[str, Value] = field(default_factory=dict)

    @property
    def is_set(self) -> bool:
        dropped = self.source is not None and self.source.value is None
        return self.value is not None or (dropped and is_stream_map_entry(self.setting.name))

    @property
    def is_default(self) -> bool:
        return self.source is None or self.source.store is Store.DEFAULT

    @property
    def may_vary(self) -> bool:
        """Whether an option or a variable gives it, so that the next run may have another."""
        if self.source is None or self.source.store in (Store.OVERRIDE, Store.ENV):
            return self.source is not None
        return self.source.store.is_expanded and bool(references(self.source.value))


class Settings(Confidential, frozen=True, eq=False, dict=True):
    """The values of a plugin's settings, or of the project's.

    Each is resolved when first asked for, so one that is wrong keeps no other from use.
    """

    owner: str
    definitions: Mapping[str, Setting]
    layers: Sequence[Layer]
    variables: Mapping[str, str]
    """What its values can refer to."""
    read_names: Callable[[Setting], Sequence[str]]
    write_prefixes: Sequence[str]
    expander: Expander
    location: Location | None = None

    @cached_property
    def _values(self) -> dict[str, Value]:
        return {}

    @cached_property
    def _variables_written(self) -> dict[str, dict[str, str]]:
        """Each launch and each later plugin asks again, and an object may have very many keys."""
        return {}

    def __getitem__(self, name: str) -> Any:
        return self.value_of(name).value

    def get(self, name: str) -> Any:
        return self[name] if name in self.definitions else None

    def value_of(self, name: str) -> Value:
        return self.resolve(self.definitions[name])

    def where(self, name: str) -> Location | None:
        """Where a setting's value is written, or else its owner."""
        source = self.value_of(name).source
        return (source and source.location) or self.location

    def definition(self, name: str) -> Setting | None:
        """Find a setting by its name or by an alias."""
        return next((s for s in self.definitions.values() if name in s.names), None)

    def resolve(self, setting: Setting) -> Value:
        if setting.name not in self._values:
            self._values[setting.name] = self._resolve(setting)
        return self._values[setting.name]

    def candidates(self, setting: Setting) -> Iterator[Found]:
        """What each store holds for a setting, highest first. The first shadows the rest."""
        return filter(None, (layer(setting) for layer in self.layers))

    def values(self, *, extras: bool | None = False, safe: bool = False) -> list[Value]:
        """The settings, the extras, or with None both. With `safe`, secrets are hidden."""
        values = [
            self.resolve(setting)
            for setting in self.definitions.values()
            if extras in (None, setting.is_extra)
        ]
        return [self.redacted(value) for value in values] if safe else values

    def redacted(self, value: Value) -> Value:
        """The value with its secrets hidden, among them those that it takes from a variable."""
        setting = value.setting
        parts = {key: self.redacted(part) for key, part in value.parts.items()}
        plain = value.value
        if parts:
            plain = cast(setting, {key: part.value for key, part in parts.items()})
        elif plain and value.source and value.source.store.is_expanded:
            variables = self._visible(setting)
            secret = {n: HIDDEN for n in references(value.source.value) if self._holds_secret(n)}
            if secret.keys() & variables.keys():
                plain = expand(value.source.value, {**variables, **secret})
        hidden = redact(plain, whole=is_secret(setting, plain))
        return replace(value, value=hidden, parts={} if setting.sensitive else parts)

    def flat(self, *, safe: bool = False) -> dict[str, Any]:
        """Each setting by its dotted name, with null for one that is unset."""
        return {v.setting.name: self._post_processed(v, v.value) for v in self.values(safe=safe)}

    def config(self, *, safe: bool = False) -> dict[str, Any]:
        """The nested settings, as a Singer plugin reads them."""
        values = self.values(safe=safe)
        return nest({v.setting.name: self._delivered(v) for v in values if v.is_set})

    def as_variables(self, *, extras: bool | None = None, safe: bool = False) -> dict[str, str]:
        variables: dict[str, str] = {}
        for value in self.values(extras=extras, safe=safe):
            if value.value is not None:
                variables |= self._as_variables(value) if safe else self._written(value)
        return variables

    @cached_property
    def secrets(self) -> list[str]:
        """The secret text in the values, and in those that they shadow."""
        return list(self._find_secrets())

    def _as_variables(self, value: Value) -> dict[str, str]:
        names = variables_written(value.setting, self.write_prefixes)
        return dict.fromkeys(names, as_text(value.setting, value.value))

    def _written(self, value: Value) -> dict[str, str]:
        name = value.setting.name
        if name not in self._variables_written:
            self._variables_written[name] = self._as_variables(value)
        return self._variables_written[name]

    def _find_secrets(self) -> Iterator[str]:
        for setting in self.definitions.values():
            # A value that cannot be resolved stops its own plugin, and must not stop another.
            with suppress(ConfigurationError):
                for found in self.candidates(setting):
                    if not found.store.is_expanded:
                        yield from secrets_in({setting.name: found.value}, whole=setting.sensitive)
                value = self.resolve(setting)
                if not value.is_default:
                    yield from secrets_in({setting.name: value.value}, whole=setting.sensitive)

    def with_secrets(self, secrets: Mapping[str, Found]) -> Settings:
        """The same, with these values above every store. A name may be of a key in an object."""
        above = dict(secrets)
        for name, found in secrets.items():
            path = split_name(name)
            for end in range(1, len(path)):
                # An object that is given whole would hide the settings inside it.
                outer = ".".join(path[:end])
                value = self.value_of(outer) if outer in self.definitions else None
                if value and isinstance(value.value, Mapping) and not value.parts:
                    whole = above[outer].value if outer in above else value.value
                    keys = [unescape(part) for part in path[end:]]
                    above[outer] = replace(found, value=with_leaf(whole, keys, found.value))
        definitions = dict(self.definitions)
        for name in secrets:
            setting = definitions.get(name, Setting(name, custom=True))
            definitions[name] = replace(setting, sensitive=True)
        layers = [lambda setting: above.get(setting.name), *self.layers]
        return replace(self, definitions=definitions, layers=layers)

    def _resolve(self, setting: Setting) -> Value:
        found = next(self.candidates(setting), None)
        if parts := self._parts(setting, found):
            sources = [part.source for part in parts.values() if part.source]
            source = min(sources, key=lambda each: each.store.rank, default=None)
            whole = {key: part.value for key, part in parts.items()}
            return Value(setting, cast(setting, whole), source, parts)
        if found is None:
            return Value(setting, None, None)
        value = self._expanded(setting, found)
        try:
            return Value(setting, cast(setting, value), found)
        except ValueError as error:
            if found.store is Store.DEFAULT:  # Some on the Hub are wrong, and the plugin copes.
                return Value(setting, value, found)
            raise self._misfit(setting, found, error) from None

    def _parts(self, setting: Setting, whole: Found | None) -> dict[str, Value]:
        """The settings inside an object, unless the object is given whole by a nearer source."""
        if whole and (whole.store is Store.DEFAULT or (whole.parent and whole.value == {})):
            whole = None
        if setting.kind is not Kind.OBJECT or (whole and not whole.parent):
            return {}
        parts: dict[str, Value] = {}
        for name in setting.names:
            for inner in self._inside.get(name, ()):
                parts.setdefault(inner.name[len(name) + 1 :], self.resolve(inner))
        given = [part.source for part in parts.values() if part.source and not part.is_default]
        is_nearer = whole is None or any(each.generations < whole.generations for each in given)
        return parts if is_nearer else {}

    @cached_property
    def _inside(self) -> Mapping[str, list[Setting]]:
        inside: dict[str, list[Setting]] = {}
        for setting in self.definitions.values():
            path = split_name(setting.name)
            for end in range(1, len(path)):
                inside.setdefault(".".join(path[:end]), []).append(setting)
        return inside

    def _expanded(self, setting: Setting, found: Found) -> Any:
        if not found.store.is_expanded or isinstance(found.value, int | float):
            return found.value
        subject = Subject(
            f"setting '{setting.name}' of {self.owner}",
            found.location,
            setting.name,
            is_sensitive=setting.sensitive,
            is_default=found.store is Store.DEFAULT,
        )
        value = self.expander.expand(found.value, self._visible(setting), subject)
        return None if found.value and not value else value

    def _visible(self, setting: Setting) -> Mapping[str, str]:
        return self._variables_for_extras if setting.is_extra else self.variables

    def _holds_secret(self, variable: str) -> bool:
        return is_named_secret(variable, self.variables.get(variable)) or any(
            variable in (*self.read_names(each), *variables_written(each, self.write_prefixes))
            for each in self.definitions.values()
            if each.sensitive
        )

    @cached_property
    def _variables_for_extras(self) -> Mapping[str, str]:
        return ChainMap(self.as_variables(extras=False), dict(self.variables))

    def _delivered(self, value: Value) -> Any:
        plain = value.value
        if value.parts:
            # Meltano keeps the unset keys at an object's first level, as nulls.
            plain = nest(
                {
                    key: self._delivered(part)
                    for key, part in value.parts.items()
                    if part.is_set or len(split_name(key)) == 1
                }
            )
        return self._post_processed(value, plain)

    def _post_processed(self, value: Value, plain: Any) -> Any:
        try:
            return post_process(value.setting, plain)
        except ValueError as error:
            raise self._misfit(value.setting, value.source, error) from None

    def _misfit(self, setting: Setting, found: Found | None, error: ValueError) -> Exception:
        return ConfigurationError(
            f"The setting '{setting.name}' of {self.owner} must be {error}.",
            f"Correct the value that comes from {found}.",
            (found and found.location) or self.location,
            code="setting",
        )


def with_leaf(tree: Any, path: Sequence[str], value: Any) -> dict[str, Any]:
    """A copy of nested objects, with `value` at the end of `path`."""
    branch, (key, *rest) = dict(tree) if isinstance(tree, Mapping) else {}, path
    return {**branch, key: with_leaf(branch.get(key), rest, value) if rest else value}
