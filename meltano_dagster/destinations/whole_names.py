"""The loaders that name a table after the whole of a stream's name."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from meltano_dagster.destinations.family import Family
from meltano_dagster.destinations.names import snake_case, underscored

_CHOOSE_STREAMS = ("overwrite", "upsert", "dedupe_before_upsert")
_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("", "0", "false", "f", "no", "n", "off", "none", "null")


class BigQuery(Family, frozen=True):
    """adswerve's target-bigquery and YouCruit's, which differ in their settings."""

    is_known = True

    def schema(self, stream: str) -> str | None:
        return self.setting("dataset", "dataset_id")

    def names(self, stream: str) -> list[str]:
        prefix, suffix = (self.setting(key) or "" for key in ("table_prefix", "table_suffix"))
        name = underscored(f"{prefix}{stream}{suffix}")
        return [name, f"{name}_view"] if self.config.get("generate_view") else [name]

    @property
    def appends(self) -> bool:
        method = (self.setting("replication_method") or "").lower()
        return method == "append" or bool(self.config.get("append_only"))


class Z3z1ma(BigQuery, frozen=True):
    """z3z1ma's target-bigquery. It merges rows by their key only if they are `denormalized`."""

    # Its releases up to 0.7.2 confirm a state while its rows wait in a temporary table, and also
    # on their way out after a batch has failed.
    confirms_too_soon = True

    @property
    def settings_as_values(self) -> dict[str, Any]:
        """The Hub has these as text, which its releases up to 0.7.2 always take for true."""
        texts = {name: self.config.get(name) for name in _CHOOSE_STREAMS}
        return {name: _choice(text) for name, text in texts.items() if isinstance(text, str)}

    def overwrites(self, stream: str | None) -> bool:
        return self._chooses("overwrite", stream)

    @property
    def appends(self) -> bool:
        merges = self._chooses("upsert", None) and self.config.get("denormalized")
        return not (merges or self.overwrites(None))

    def _chooses(self, setting: str, stream: str | None) -> bool:
        """Whether a setting is on for this stream or, for None, for any."""
        patterns = self.settings_as_values.get(setting, self.config.get(setting))
        if not isinstance(patterns, list):
            return bool(patterns)
        if stream is None:
            return any(not str(pattern).startswith("!") for pattern in patterns)
        matching = [p for p in map(str, patterns) if fnmatchcase(stream, p.removeprefix("!"))]
        return bool(matching) and not matching[-1].startswith("!")


def _choice(text: str) -> Any:
    """A switch, or a list of patterns, from text: `false`, `["a*"]` or `a*, !ab`."""
    word = text.strip().lower()
    if word in _TRUE or word in _FALSE:
        return word in _TRUE
    if word.startswith("["):
        with suppress(ValueError):
            return json.loads(text)
    return [part.strip() for part in text.split(",") if part.strip()]


class Datamill(Family, frozen=True):
    """Datamill's target-postgres and target-snowflake."""

    is_known = True

    def schema(self, stream: str) -> str:
        return self.setting("postgres_schema", "snowflake_schema") or "public"

    def names(self, stream: str) -> list[str]:
        name = re.sub("^(?![a-z_])", "_", re.sub(r"[^\w$]", "_", stream.lower()))
        return [name.upper() if self.engine == "snowflake" else name]


class Sqlite(Family, frozen=True):
    """MeltanoLabs' target-sqlite."""

    is_known = True

    @property
    def file(self) -> str | None:
        path = PurePosixPath(self.setting("database") or "")
        return str(path.with_suffix(".db")) if path.name else None

    def names(self, stream: str) -> list[str]:
        return [snake_case(stream)]
