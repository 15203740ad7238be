"""What a plugin, or the project, declares about one of its settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.project.fields import Fields

PROCESSORS = ("nest_object", "parse_date", "stringify", "upcase_string")


class Kind(str, Enum):
    STRING = "string"
    INTEGER = "integer"
    BOOLEAN = "boolean"
    DECIMAL = "decimal"
    DATE = "date_iso8601"
    EMAIL = "email"
    PASSWORD = "password"
    OAUTH = "oauth"
    OPTIONS = "options"
    FILE = "file"
    ARRAY = "array"
    OBJECT = "object"
    HIDDEN = "hidden"


_KIND_OF_VALUE: Mapping[type, Kind] = {
    bool: Kind.BOOLEAN,  # Before int, of which it is a subclass.
    int: Kind.INTEGER,
    float: Kind.DECIMAL,
    dict: Kind.OBJECT,
    list: Kind.ARRAY,
}


@dataclass(frozen=True)
class Setting:
    """A setting's definition. The name of an extra starts with an underscore."""

    name: str
    kind: Kind | None = None
    default: Any = None
    aliases: tuple[str, ...] = ()
    env: str | None = None
    env_aliases: tuple[str, ...] = ()
    options: tuple[Any, ...] = ()
    sensitive: bool = False
    env_specific: bool = False
    hidden: bool = False
    custom: bool = False
    processor: str | None = None
    post_processor: str | None = None
    description: str | None = None

    @property
    def is_extra(self) -> bool:
        return self.name.startswith("_")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.name, *self.aliases)))


def kind_of(value: Any) -> Kind | None:
    """The kind of a setting that nothing declares, told from the value written for it."""
    return next((kind for cls, kind in _KIND_OF_VALUE.items() if isinstance(value, cls)), None)


def read_setting(fields: Fields) -> Setting:
    kind_name = _choice(fields, "kind", [kind.value for kind in Kind])
    kind = Kind(kind_name) if kind_name else None
    return Setting(
        name=fields.required_text("name"),
        kind=kind,
        default=fields.data.get("value"),
        aliases=fields.texts("aliases"),
        env=fields.text("env"),
        env_aliases=fields.texts("env_aliases"),
        options=tuple(
            option.get("value") if isinstance(option, Mapping) else option
            for option in fields.items("options")
        ),
        sensitive=bool(fields.data.get("sensitive")) or kind in (Kind.PASSWORD, Kind.OAUTH),
        env_specific=bool(fields.data.get("env_specific")),
        hidden=bool(fields.data.get("hidden")) or kind is Kind.HIDDEN,
        processor=_choice(fields, "value_processor", PROCESSORS),
        post_processor=_choice(fields, "value_post_processor", PROCESSORS),
        description=fields.text("description"),
    )


def _choice(fields: Fields, key: str, choices: list[str] | tuple[str, ...]) -> str | None:
    value = fields.text(key)
    if value and value not in choices:
        raise ConfigurationError(
            f"'{value}' is not a {key} that {fields.what} can have.",
            suggest(value, choices),
            fields.where(key),
        )
    return value
