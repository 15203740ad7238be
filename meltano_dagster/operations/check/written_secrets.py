"""The check for secrets that stand in the project's files, in whichever environment."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meltano_dagster.errors import Location, Problem
from meltano_dagster.masking.secrets import inner_secrets, looks_secret
from meltano_dagster.operations.check.findings import Finding
from meltano_dagster.project.keys import Written, flatten, is_within, variable_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.project.setting import PROJECT_SETTINGS
from meltano_dagster.settings.expansion import without_references

_HINT = "Move it to .env or the shell, and change it if the file has been shared."
# The Hub marks some of these as sensitive, but they say where a secret is, or whose it is.
_NO_SECRET = re.compile(r"(?:^|[_.])(?:path|file|user(?:name)?|email|client_id)$", re.IGNORECASE)
_DOLLAR_IN_WORD = re.compile(r"[^\s/:=@\\]\$[A-Z]")


def check_written_secrets(project: MeltanoProject) -> Iterator[Finding]:
    sensitive = {setting.name for setting in PROJECT_SETTINGS if setting.sensitive}
    yield from _scan(project.settings, "setting '{}' of the project", sensitive)
    variables = {variable_name("meltano", name) for name in sensitive}
    envs = [project.env]
    envs += [each.env for each in project.environments.values()]
    envs += [each.env for each in project.schedules.values()]
    envs += [each.env for each in project.jobs.values()]
    for plugin in project.plugins:
        sensitive = set(plugin.sensitive_names)
        variables |= {
            variable_name(p, name) for name in sensitive for p in plugin.variable_prefixes
        }
        in_environments = [each.configuration(plugin) for each in project.environments.values()]
        for configuration in (plugin.configuration, *in_environments):
            envs.append(configuration.env)
            yield from _scan(configuration.values, f"setting '{{}}' of the {plugin}", sensitive)
        yield from _scan(_of_definition(plugin), f"'{{}}' of the {plugin}", sensitive)
        for name, config in plugin.mappings.items():
            # The keys of `stream_maps` are columns, such as a `password` that is being masked.
            values = {k: v for k, v in flatten(config) if not k.startswith("stream_maps")}
            yield from _scan(values, f"setting '{{}}' of the mapping '{name}'", sensitive)
    for env in envs:
        yield from _scan(dict(flatten(env)), "variable {}", variables)


def _of_definition(plugin: Plugin) -> dict[str, Written]:
    own: dict[str, Any] = {}
    if plugin.is_custom and not plugin.parent:
        own = {setting.name: setting.default for setting in plugin.settings}
    if not plugin.parent or plugin.parent.pip_url != plugin.pip_url:
        own["pip_url"] = plugin.pip_url
    return {name: Written(value, plugin.location) for name, value in own.items()}


def _scan(
    values: Mapping[str, Written], subject: str, sensitive: Collection[str]
) -> Iterator[Finding]:
    for name, written in values.items():
        if name.startswith(("_", "stream_maps.")):
            continue
        what = subject.replace("{}", name, 1)
        yield from _judge(written.value, what, name, is_within(name, sensitive), written.location)


def _judge(
    value: Any, what: str, key: str, is_declared: bool, location: Location | None
) -> Iterator[Finding]:
    if isinstance(value, list):
        for item in value:
            yield from _judge(item, what, key, is_declared, location)
    elif isinstance(value, Mapping):
        for name, written in flatten(value):
            yield from _judge(written.value, what, name, is_declared, written.location or location)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        text = str(value)
        is_secret = (is_declared or looks_secret(key)) and not _NO_SECRET.search(key)
        for secret in [text] if is_secret else inner_secrets(text):
            literal = without_references(secret)
            if literal and _DOLLAR_IN_WORD.search(secret):
                message = f"The {what} holds a secret, in which a dollar sign starts a variable."
                hint = f"{_HINT} In meltano.yml, a dollar sign is written \\$."
                yield Finding("warning", "dollar-in-secret", Problem(message, hint, location))
            elif secret and literal == secret and not secret.startswith("{{"):
                message = f"The {what} holds a secret in plain text."
                yield Finding("warning", "secret", Problem(message, _HINT, location))
