"""Typed access to a mapping from one of the project's files, with errors that give the line."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location, Problem, did_you_mean
from meltano_dagster.project.keys import is_slip
from meltano_dagster.project.yaml.read import YamlMap

# The keys that keep data out of a destination. To pass over one would load that data.
GUARDING_ANNOTATIONS = ("mappings", "new_columns", "new_streams")
_GUARDING = {*GUARDING_ANNOTATIONS, "select", "select_filter", "stream_maps"}
ASTRAY = {
    **dict.fromkeys(GUARDING_ANNOTATIONS, "under the extractor's `annotations.dagster`"),
    "dagster": "under the extractor's `annotations`",
}
ASTRAY_IN_A_LOADER = {**ASTRAY, "select": "in the extractor's entry, beside `config`"}


def guards_data(value: Any) -> bool:
    """Whether a value has, at any depth, a key that keeps data out of a destination."""
    if isinstance(value, Mapping):
        return not _GUARDING.isdisjoint(value) or any(map(guards_data, value.values()))
    return isinstance(value, list) and any(map(guards_data, value))


class Fields:
    """One mapping of meltano.yml or of a lock file. A null value counts as an absent key."""

    def __init__(self, data: Any, what: str, location: Location | None) -> None:
        if not isinstance(data, Mapping | None):
            raise ConfigurationError(
                f"{what[0].upper()}{what[1:]} must be a mapping of keys to values.",
                location=location,
            )
        self.data: Mapping[str, Any] = {} if data is None else data
        self.what = what
        self.location = getattr(data, "location", None) or location

    def __contains__(self, key: str) -> bool:
        return self.data.get(key) is not None

    def where(self, key: str) -> Location | None:
        return self.data.where(key) if isinstance(self.data, YamlMap) else self.location

    def without(self, keys: Collection[str]) -> YamlMap:
        rest = YamlMap(self.location)
        for key, value in self.data.items():
            if key not in keys:
                rest.put(key, value, self.where(key))
        return rest

    def error(self, key: str, expected: str) -> ConfigurationError:
        return ConfigurationError(
            f"'{key}' of {self.what} must be {expected}.", location=self.where(key)
        )

    def text(self, key: str) -> str | None:
        value = self.data.get(key)
        if isinstance(value, Mapping | list):
            raise self.error(key, "text")
        return None if value is None else str(value)

    def required_text(self, key: str) -> str:
        if value := self.text(key):
            return value
        raise ConfigurationError(f"'{key}' is missing from {self.what}.", location=self.location)

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        value = self.text(key)
        if value and value not in choices:
            raise self.error(key, f"one of {', '.join(choices)}")
        return value

    def flag(self, key: str) -> bool:
        value = self.data.get(key)
        if not isinstance(value, bool | None):
            raise self.error(key, "true or false")
        return bool(value)

    def whole_number(self, key: str, *, least: int, most: int) -> int | None:
        value = self.data.get(key)
        if value is not None and (type(value) is not int or not least <= value <= most):
            raise self.error(key, f"a whole number from {least} to {most}")
        return value

    def items(self, key: str) -> list[Any]:
        value = self.data.get(key)
        if not isinstance(value, list | None):
            raise self.error(key, "a list")
        return value or []

    def texts(self, key: str) -> tuple[str, ...]:
        """A list of text, for which one text alone may stand."""
        value = self.data.get(key)
        values = [value] if isinstance(value, str) else self.items(key)
        if any(isinstance(item, Mapping | list | None) for item in values):
            raise self.error(key, "a list of text")
        return tuple(str(item) for item in values)

    def section(self, key: str) -> Fields:
        return Fields(self.data.get(key), f"'{key}' of {self.what}", self.where(key))

    def entries(self, key: str, what: str) -> Iterator[Fields]:
        """The mappings of a list, each called by its name where it has one."""
        for item in self.items(key):
            name = item.get("name") if isinstance(item, Mapping) else None
            yield Fields(item, f"{what} '{name}'" if name else f"each {what}", self.where(key))

    def variables(self, key: str = "env") -> YamlMap:
        section = self.section(key)
        variables = YamlMap(section.location)
        for name in section.data:
            if (value := section.text(name)) is not None:
                variables.put(name, value, section.where(name))
        return variables

    def unknown_keys(
        self, known: Collection[str], astray: Mapping[str, str] | None = None
    ) -> list[Problem]:
        """Return a warning for each, but refuse a slip that would let data through.

        `astray` has keys that people are apt to write here, each with the place where it belongs.
        """
        problems, astray = [], astray or {}
        for key in self.data:
            if key in known:
                continue
            message = f"The key '{key}' of {self.what} is not known"
            meant = next((each for each in (*known, *astray) if is_slip(key, each)), None)
            if meant and guards_data({meant: self.data[key]}):
                hint = (
                    f"Did you mean '{meant}'?"
                    if meant in known
                    else f"Put `{meant}` {astray[meant]}."
                )
                raise ConfigurationError(
                    f"{message}, so what it is meant to leave out would be loaded.",
                    hint,
                    self.where(key),
                    code="misspelt-exclusion",
                )
            problems.append(
                Problem(f"{message}.", did_you_mean(key, known), self.where(key), code="project")
            )
        return problems
