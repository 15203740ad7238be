"""dbt's options. An argument wins over `DBT_ENGINE_<OPTION>`, and that over `DBT_<OPTION>`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from meltano_dagster.project.keys import variable_name


def flags(arguments: Sequence[str]) -> dict[str, str]:
    """Each flag with what follows it, as `--flag value` or `--flag=value`. The last one counts."""
    found = {}
    for word, following in pairwise([*arguments, ""]):
        if word.startswith("-"):
            flag, is_joined, value = word.partition("=")
            found[flag] = value if is_joined else following
    return found


def option(name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> str | None:
    """The value of an option such as `target-path`."""
    values = (flags(arguments).get(f"--{name}"), *map(variables.get, _variables_of(name)))
    return next(filter(None, values), None)


def with_options(variables: Mapping[str, str], **options: object) -> dict[str, str]:
    """Set options such as `target_path`, for any version of dbt."""
    given = {each: str(value) for name, value in options.items() for each in _variables_of(name)}
    return {**variables, **given}


def _variables_of(name: str) -> tuple[str, str]:
    return variable_name("dbt_engine", name), variable_name("dbt", name)
