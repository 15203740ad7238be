"""One setting, as `config list` shows it."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice

import click

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.setting import Setting
from meltano_dagster.settings.secrets import is_named_secret, looks_secret, redact
from meltano_dagster.settings.values import Settings


def describe(settings: Settings, setting: Setting, *, safe: bool) -> str:
    def shown(value: object) -> str:
        is_named = looks_secret(setting.name) and (
            isinstance(value, str) or is_named_secret(setting.name, value)
        )
        hides = setting.sensitive or is_named
        return repr(redact(value, whole=hides) if safe else value)

    head = (
        f"{click.style(setting.name, bold=True)} [env: {', '.join(settings.read_names(setting))}]"
    )
    try:
        value = settings.resolve(setting)
    except ConfigurationError as error:
        return f"{head} {click.style('has no usable value', fg='red')}\n    {error}"
    source = f" (from {value.source})" if value.source else ""
    current = settings.redacted(value) if safe else value
    lines = [f"{head} current value: {shown(current.value)}{source}"]
    with suppress(ConfigurationError):  # A conflict in a store that is never reached is harmless.
        for found in islice(settings.candidates(setting), 1, None):
            lines.append(f"    shadows {shown(found.value)} (from {found})")
    if setting.description:
        lines.append(click.style(f"    {setting.description.strip()}", dim=True))
    return "\n".join(lines)
