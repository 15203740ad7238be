"""`discover` and `hub`."""

from __future__ import annotations

import os
from collections.abc import Iterator

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.plugins.hub import Hub, HubEntry
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import find_root
from meltano_dagster.project.setting import PROJECT_SETTINGS
from meltano_dagster.runtime.installing import hub_of


def _hub(app: App) -> Hub:
    """A newcomer looks at the Hub before making a project."""
    try:
        find_root(app.cwd, os.environ)
    except ConfigurationError:
        default = next(each.default for each in PROJECT_SETTINGS if each.name == "hub_url")
        return Hub(
            os.environ.get("MELTANO_HUB_URL") or default,
            auth=os.environ.get("MELTANO_HUB_URL_AUTH"),
            api_root=os.environ.get("MELTANO_HUB_API_ROOT"),
        )
    return hub_of(app.workspace(warn=False))


def _entries(app: App, plugin_type: PluginType | None) -> Iterator[tuple[str, HubEntry]]:
    client = _hub(app)
    for each in [plugin_type] if plugin_type else PluginType:
        yield from ((each.singular, entry) for entry in client.index(each.value))


@click.command()
@click.argument("word", metavar="[TYPE]", default="all")
@options.text_or_json
@pass_app
def discover(app: App, word: str, output_format: str) -> None:
    """List the Hub's plugins and their variants, the default first."""
    plugin_type = PluginType.named(word)
    if not plugin_type and word != "all":
        raise ConfigurationError(
            f"'{word}' is not a type of plugin.", suggest(word, [each.value for each in PluginType])
        )
    entries = list(_entries(app, plugin_type))
    if output_format == "json":
        print_json([{"type": t, "name": e.name, "variants": list(e.variants)} for t, e in entries])
    else:
        rows = [[kind, entry.name, ", ".join(entry.variants)] for kind, entry in entries]
        print_table(["Type", "Name", "Variants, the default first"], rows)


@click.group()
def hub() -> None:
    """Search the Hub, or see whether it answers."""


@hub.command("list")
@click.argument("pattern", default="")
@options.plugin_type
@click.option("--all", "every_variant", is_flag=True, help="Every variant, not only the default.")
@options.ignored_flag("--refresh")  # We keep no cache.
@options.text_or_json
@pass_app
def list_(
    app: App, pattern: str, plugin_type: PluginType | None, every_variant: bool, output_format: str
) -> None:
    """List the Hub's plugins, or those with PATTERN in their name or variant."""
    listed = [
        {"type": kind, "name": entry.name, "variant": v, "default": v == entry.default_variant}
        for kind, entry in _entries(app, plugin_type)
        for v in (entry.variants if every_variant else [entry.default_variant])
        if any(pattern.casefold() in word.casefold() for word in (entry.name, v))
    ]
    if output_format == "json":
        print_json(listed)
    else:
        rows = [[p["type"], p["name"], p["variant"], "yes" if p["default"] else ""] for p in listed]
        print_table(["Type", "Name", "Variant", "Default"], rows)


@hub.command()
@pass_app
def ping(app: App) -> None:
    """Fail unless the Hub answers."""
    _hub(app).index(PluginType.ORCHESTRATORS.value)  # The smallest.
    click.echo("The Hub answers.")
