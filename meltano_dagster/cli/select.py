"""The command `select`."""

from __future__ import annotations

import click
from msgspec.structs import asdict

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json
from meltano_dagster.operations import selection
from meltano_dagster.operations.invoke import locked_plugin
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.installing import ready

_COLOURS = {"selected": "green", "excluded": "red"}


@click.command()
@click.argument("extractor")
@click.argument("streams", default="*")
@click.argument("properties", default="*")
@click.option("--list", "as_text", is_flag=True, help="List what is selected.")
@click.option("--json", "as_json", is_flag=True, help="List what is selected, as JSON.")
@click.option("--all", "everything", is_flag=True, help="List what is not selected too.")
@click.option("--exclude", is_flag=True, help="The pattern excludes what it matches.")
@click.option("--rm", "--remove", "remove", is_flag=True, help="Remove the pattern.")
@click.option("--clear", is_flag=True, help="Remove every pattern, which selects all.")
@options.refresh_catalog
@options.installs
@options.only_install
@options.database_uri
@pass_app
def select(
    app: App,
    extractor: str,
    streams: str,
    properties: str,
    as_text: bool,
    as_json: bool,
    everything: bool,
    exclude: bool,
    remove: bool,
    clear: bool,
    refresh_catalog: bool,
) -> None:
    """Choose an extractor's streams and properties by glob, or list them.

    Each glob is `*` by default. The list of an environment or of an inheriting plugin replaces
    the earlier one, so it is started with that one's exclusions.
    """
    workspace = app.workspace(use_default_environment=False)
    plugin = workspace.project.plugin(extractor, PluginType.EXTRACTORS)
    pattern = f"{'!' if exclude else ''}{streams}.{properties}"
    if clear:
        selection.clear_patterns(workspace, plugin)
    elif not (as_text or as_json):
        (selection.remove_pattern if remove else selection.add_pattern)(workspace, plugin, pattern)
    else:
        with app.run_context(workspace) as context:
            context, plugin = locked_plugin(context, extractor, PluginType.EXTRACTORS)
            if app.only_install:
                ready(context, plugin)
                return
            patterns = context.workspace.resolver.plugin(plugin).settings["_select"]
            entries = [
                entry
                for entry in sorted(selection.listed(context, plugin, refresh=refresh_catalog))
                if everything or entry.selection in ("selected", "automatic")
            ]
        if as_json:
            print_json({"enabled_patterns": patterns, "streams": list(map(asdict, entries))})
            return
        click.echo("\n\t".join(["Enabled patterns:", *patterns]) + "\n\nSelected properties:")
        for entry in entries:
            line = f"\t[{entry.selection:<11}] {entry.stream}.{entry.property}"
            click.secho(line, fg=_COLOURS.get(entry.selection))
