"""The questions of `add --custom`. They come in Meltano's order, so piped answers suit both."""

from __future__ import annotations

import re
from typing import Any

import click

from meltano_dagster.errors import suggest
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.setting import Kind

_WITH_SETTINGS = (PluginType.EXTRACTORS, PluginType.LOADERS, PluginType.TRANSFORMERS)


def ask_for_definition(plugin_type: PluginType, name: str) -> dict[str, Any]:
    click.echo(f"Describe the {plugin_type.singular} '{name}'. Enter takes what is in brackets.")
    namespace = click.prompt("Namespace", default=name.replace("-", "_")).strip()
    answer = click.prompt(
        "What to install: a package, git+URL, -e FOLDER, or n for nothing", default=name
    ).strip()
    pip_url = None if answer == "n" else answer
    # The last part of a package, folder or address, without its version or suffix.
    guess = re.search(r"([\w-]+)(?:[.@=<>~\[#][^/]*)?/?$", pip_url or name)
    executable = click.prompt("Executable", default=guess[1] if guess else name).strip()
    definition: dict[str, Any] = {
        "namespace": namespace,
        "pip_url": pip_url,
        "executable": executable,
    }
    if plugin_type is PluginType.EXTRACTORS:
        question = "Capabilities, such as catalog, discover, state"
        definition["capabilities"] = click.prompt(question, default="", value_proc=_words)
    if plugin_type in _WITH_SETTINGS:
        question = "Settings, such as host, port:integer, token:password"
        definition["settings"] = click.prompt(question, default="", value_proc=_settings)
    return definition


def _words(answer: str) -> list[str]:
    return [word.strip() for word in answer.split(",") if word.strip()]


def _settings(answer: str) -> list[dict[str, str]]:
    settings, kinds = [], [kind.value for kind in Kind]
    for word in _words(answer):
        name, _, kind = map(str.strip, word.partition(":"))
        if not name or (kind and kind not in kinds):
            raise click.BadParameter(f"'{word}' is not name or name:kind. {suggest(kind, kinds)}")
        settings.append({"name": name, "kind": kind})
    return settings
