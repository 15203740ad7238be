"""The stores that can give a setting its value, and the layer that looks in each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from typing import Any

from msgspec.structs import replace

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.project.keys import Written, variable_name
from meltano_dagster.project.setting import Setting


class Store(Enum):
    """A place that holds values, in order of precedence. A parent's come before the default."""

    ROTATED = "a rotated token"
    OVERRIDE = "an option of this run"
    ENV = "the environment"
    DOTENV = ".env"
    ENVIRONMENT = "the active environment in meltano.yml"
    FILE = "meltano.yml"
    DATABASE = "the system database"
    DEFAULT = "the default"

    @property
    def rank(self) -> int:
        """Its place in the order of precedence. The lower wins."""
        return list(Store).index(self)

    @property
    def is_expanded(self) -> bool:
        return self in (Store.ENVIRONMENT, Store.FILE, Store.DEFAULT)


class Found(Confidential, frozen=True):
    """A value as a store holds it, before it is expanded or cast, and where that is."""

    value: Any
    store: Store
    location: Location | None = None
    variable: str | None = None
    parent: str | None = None
    generations: int = 0
    """How far up the chain of `inherit_from` that parent is."""
    note: str | None = None

    def __str__(self) -> str:
        place = self.location or self.store.value
        source = f"{self.variable} in {place}" if self.variable else str(place)
        source = f"{source} {self.note}" if self.note else source
        return f"{source}, through '{self.parent}'" if self.parent else source


Layer = Callable[[Setting], Found | None]


def values_layer(store: Store, values: Mapping[str, Written], owner: str) -> Layer:
    def find(setting: Setting) -> Found | None:
        names = [name for name in setting.names if name in values]
        if not names:
            return None
        written = values[names[0]]
        if any(values[name].value != written.value for name in names[1:]):
            raise ConfigurationError(
                f"The setting '{setting.name}' of {owner} is given twice, as {_listed(names)}.",
                "Keep one of them.",
                values[names[-1]].location,
            )
        if written.value is None and not is_stream_map_entry(setting.name):
            return None
        return Found(written.value, store, written.location)

    return find


def variables_layer(
    store: Store, variables: Mapping[str, Written], names_of: Callable[[Setting], Sequence[str]]
) -> Layer:
    def find(setting: Setting) -> Found | None:
        if not variables:
            return None
        names = [name for name in names_of(setting) if name.removeprefix("!") in variables]
        if not names:
            return None
        if len(names) > 1:
            same = len({variables[name.removeprefix("!")].value for name in names}) == 1
            fault = "Conflicting values for setting found in"
            if same:
                fault = "Setting value set via multiple environment variables"
            raise ConfigurationError(
                f"{fault}: {names}",
                f"Set '{setting.name}' through one of them only.",
                variables[names[-1].removeprefix("!")].location,
            )
        variable = names[0].removeprefix("!")
        value = variables[variable].value
        if variable != names[0]:
            value = str(value.lower() not in ("true", "yes", "on", "1"))
        return Found(value, store, variables[variable].location, variable)

    return find


def database_layer(read: Callable[[], Mapping[str, Any]]) -> Layer:
    """The layer of the system database, which is read only when a setting gets this far."""

    def find(setting: Setting) -> Found | None:
        value = read().get(setting.name)
        plain = float(value) if isinstance(value, Decimal) else value
        return None if value is None else Found(plain, Store.DATABASE)

    return find


def inherited_layer(layer: Layer, parent: str, generations: int = 1) -> Layer:
    def find(setting: Setting) -> Found | None:
        found = layer(setting)
        return found and replace(found, parent=parent, generations=generations)

    return find


def default_layer(setting: Setting) -> Found | None:
    return None if setting.default is None else Found(setting.default, Store.DEFAULT)


def variables_read(setting: Setting, prefixes: Sequence[str], *, aliases: bool) -> list[str]:
    """The variables that set a setting. One that starts with `!` means the opposite."""
    names = [variable for name in setting.names for variable in _variables(prefixes, name)]
    return list(dict.fromkeys([*names, *(setting.env_aliases if aliases else ())]))


def variables_written(setting: Setting, prefixes: Sequence[str]) -> list[str]:
    names = [setting.env, *_variables(prefixes, setting.name), *setting.env_aliases]
    return [name for name in dict.fromkeys(names) if name and not name.startswith("!")]


def _variables(prefixes: Sequence[str], name: str) -> list[str]:
    own = variable_name(name)
    return [f"{variable_name(prefix)}_{own}" if prefix else own for prefix in prefixes]


def is_stream_map_entry(name: str) -> bool:
    """Whether a setting is inside `stream_maps`, where a null drops a column or a stream."""
    return name.startswith("stream_maps.")


def _listed(names: Sequence[str]) -> str:
    return " and ".join(f"'{name}'" for name in names)
