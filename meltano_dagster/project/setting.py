"""The definition of a setting, and those of the project's own."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.project.fields import Fields

PROCESSORS = ("nest_object", "parse_date", "stringify", "upcase_string")


class Kind(str, Enum):
    """The type of a setting's value, which decides how text is cast to it."""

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


class Setting(Struct, frozen=True):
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


LOG_LEVELS = ("debug", "info", "warning", "error", "critical", "disabled")
LOG_FORMATS = ("colored", "uncolored", "json", "key_value", "plain")

PROJECT_SETTINGS = (
    Setting("default_environment"),
    Setting("send_anonymous_usage_stats", Kind.BOOLEAN, True),
    Setting("disable_tracking", Kind.BOOLEAN),
    Setting("project_id"),
    Setting(
        "database_uri", default="sqlite:///$MELTANO_SYS_DIR_ROOT/meltano.db", env_specific=True
    ),
    Setting("database_max_retries", Kind.INTEGER, 3),
    Setting("database_retry_timeout", Kind.INTEGER, 5),
    Setting("project_readonly", Kind.BOOLEAN, False, env_specific=True),
    Setting("hub_api_root"),
    Setting("hub_url", default="https://hub.meltano.com"),
    Setting("hub_url_auth", sensitive=True),
    Setting("elt.buffer_size", Kind.INTEGER, 104_857_600),
    Setting("python"),
    Setting("auto_install", Kind.BOOLEAN, True),
    Setting("state_backend.uri", default="systemdb", env_specific=True),
    Setting("state_backend.lock_timeout_seconds", Kind.INTEGER, 10, env_specific=True),
    Setting("state_backend.lock_retry_seconds", Kind.INTEGER, 1, env_specific=True),
    Setting("state_backend.azure.connection_string", sensitive=True),
    Setting("state_backend.azure.storage_account_url", env_specific=True),
    Setting("state_backend.gcs.application_credentials", sensitive=True),
    Setting("state_backend.gcs.application_credentials_path", env_specific=True),
    Setting("state_backend.gcs.application_credentials_json", sensitive=True),
    Setting("state_backend.s3.aws_access_key_id", sensitive=True),
    Setting("state_backend.s3.aws_secret_access_key", sensitive=True),
    Setting("state_backend.s3.endpoint_url", env_specific=True),
    # Ours. They have no default here, where one would be handed to plugins as a variable.
    Setting(
        "retention.days",
        Kind.INTEGER,
        description="How long old logs and copies of state are kept. Unset, 90.",
    ),
    Setting(
        "retention.megabytes",
        Kind.INTEGER,
        description="How much room the copies of one state ID may take. Unset, 100.",
    ),
    Setting("cli.log_level", Kind.OPTIONS, "info", options=LOG_LEVELS, env_specific=True),
    Setting("cli.log_config", default="logging.yaml"),
    Setting("cli.log_format", Kind.OPTIONS, "colored", options=LOG_FORMATS),
    Setting("cli.disable_version_check", Kind.BOOLEAN, False),
    Setting("snowplow.collector_endpoints", Kind.ARRAY),
    Setting("venv.backend", Kind.OPTIONS, "uv", options=("virtualenv", "uv")),
    Setting("experimental", Kind.BOOLEAN, False),
    Setting("ff.strict_env_var_mode", Kind.BOOLEAN, False),
    Setting("ff.plugin_locks_required", Kind.BOOLEAN, False),
)
