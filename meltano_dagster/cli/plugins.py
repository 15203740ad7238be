"""The commands that make a project, search the Hub, and add, lock, install and list plugins."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import click
from msgspec.structs import replace

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.errors import ConfigurationError, InstallError, suggest
from meltano_dagster.masking.secrets import hide_url_secrets
from meltano_dagster.operations.manage import add as adding
from meltano_dagster.operations.manage import remove as removing
from meltano_dagster.operations.manage import scaffolding
from meltano_dagster.operations.manage.add import Request, read_reference, type_by_prefix
from meltano_dagster.operations.manage.install import (
    chosen_plugins,
    install_or_upgrade,
    lock_definitions,
    lock_packages,
    scheduled_plugins,
)
from meltano_dagster.plugins.hub import Hub, HubEntry
from meltano_dagster.plugins.lock_files import package_lock_path
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import find_root
from meltano_dagster.project.setting import PROJECT_SETTINGS, Kind
from meltano_dagster.runtime.installing import hub_of, installed_version


@click.command()
@click.argument("folder", required=False)
@click.option("--force", is_flag=True, help="Replace a meltano.yml that is there.")
@options.ignored_flag("--no-usage-stats")  # Always so.
@options.database_uri
@pass_app
def init(app: App, folder: str | None, force: bool) -> None:
    """Make a new project in FOLDER, which may be `.`."""
    name: str = folder or click.prompt("The folder for the new project")
    root = (app.cwd / name).resolve()
    scaffolding.init(root, force=force)
    steps = [
        *([] if root == app.cwd else [f"cd {shlex.quote(name)}"]),
        "meltano-dagster discover extractors",
        "meltano-dagster add extractor NAME",
        "meltano-dagster add loader NAME",
        "meltano-dagster dev",
    ]
    click.echo("\n  ".join([f"Made a project in {root}. Next:\n", *steps]))


def _hub(app: App) -> Hub:
    """The project's Hub or, for a newcomer who has no project yet, the one that variables name."""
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
def list_hub(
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


_FORCE_HELP = "Ignore the versions of Python that the packages ask for."
_names = options.stacked(
    click.argument("words", nargs=-1, metavar="[TYPE] [NAME]..."),
    options.plugin_type,
    options.database_uri,
)
_include_related = click.option(
    "--include-related", is_flag=True, help="Also the transform that goes with each extractor."
)


def _split(
    words: Sequence[str], plugin_type: PluginType | None
) -> tuple[PluginType | None, Sequence[str]]:
    """Split words into a type and names. As before Meltano 4, a type or `-` may come first."""
    if words[:1] == ("-",):
        return plugin_type, words[1:]
    named = PluginType.named(words[0]) if words else None
    if not named or (plugin_type and len(words) == 1):  # Then the word is a plugin's name.
        return plugin_type, words
    if plugin_type not in (None, named):
        raise click.UsageError(f"'{words[0]}' and --plugin-type name different types.")
    return named, words[1:]


@click.command()
@_names
@click.option("--variant", help="Take this variant rather than the Hub's default.")
@click.option("--inherit-from", metavar="NAME", help="A plugin of the project, or of the Hub.")
@click.option("--as", "as_name", metavar="NAME", help="Add the plugin under this name.")
@click.option("--custom", is_flag=True, help="Describe a plugin that is not on the Hub.")
@click.option("--from-ref", "reference", metavar="PATH|URL", help="Read the definition there.")
@click.option("--python", help="The Python to install it with, such as python3.11.")
@click.option("--install/--no-install", "installs", default=True, help="Whether to install it.")
@click.option("--update/--no-update", default=True, help="Whether to update one that is there.")
@click.option("--force-install", "force", is_flag=True, help=_FORCE_HELP)
@_include_related
@pass_app
def add(
    app: App,
    /,
    words: tuple[str, ...],
    plugin_type: PluginType | None,
    variant: str | None,
    inherit_from: str | None,
    as_name: str | None,
    custom: bool,
    reference: str | None,
    python: str | None,
    **flags: bool,
) -> None:
    """Add plugins to the project, lock their definitions and install them."""
    plugin_type, names = _split(words, plugin_type)
    if not (names or reference):
        raise click.UsageError("Name the plugin to add. `discover` lists those on the Hub.")
    if len(names) > 1 and (as_name or reference):
        raise click.UsageError("--as and --from-ref take one plugin at a time.")
    sources = [custom, reference, inherit_from or (as_name and not reference)]
    if sum(map(bool, sources)) > 1 or (inherit_from and as_name):
        raise click.UsageError("Give only one of --custom, --from-ref, --inherit-from and --as.")
    workspace = app.workspace()
    workspace.raise_if_readonly()
    requests = [Request(name, plugin_type, variant, inherit_from, python) for name in names]
    if reference:
        definition = read_reference(reference, app.cwd)
        requests = [
            Request(as_name or definition["name"], plugin_type, variant, None, python, definition)
        ]
    elif as_name:
        requests = [replace(requests[0], name=as_name, inherit_from=names[0])]
    elif custom:
        for index, request in enumerate(requests):
            kind = plugin_type or type_by_prefix(request.name) or PluginType.UTILITIES
            definition = ask_for_definition(kind, request.name)
            requests[index] = replace(request, type=kind, definition=definition)
    with app.run_context(workspace) as context:
        adding.add(context, requests, **flags)


@click.command()
@_names
@pass_app
def remove(app: App, words: tuple[str, ...], plugin_type: PluginType | None) -> None:
    """Remove plugins, with their lock files and their installations. State is kept."""
    plugin_type, names = _split(words, plugin_type)
    if not names:
        raise click.UsageError("Name the plugin to remove.")
    workspace = app.workspace(use_default_environment=False)
    plugins = list(dict.fromkeys(workspace.project.plugin(name, plugin_type) for name in names))
    mentions = removing.remove(workspace, plugins)
    for each in plugins:
        click.echo(f"Removed the {each}.")
    for problem in mentions:
        app.warn(problem)


@click.command()
@_names
@click.option("--packages", is_flag=True, help="Also pin each plugin's exact packages.")
@click.option(
    "--update",
    "-u",
    is_flag=True,
    help="Fetch the definitions anew or, with --packages, take the newest packages instead.",
)
@options.ignored_flag("--all")  # Meltano 3 requires it.
@pass_app
def lock(
    app: App, words: tuple[str, ...], plugin_type: PluginType | None, packages: bool, update: bool
) -> None:
    """Save the Hub's definitions of the project's plugins, and their packages, under plugins/."""
    # Packages are locked in the environment in which `install` would expand each pip_url.
    workspace = app.workspace(use_default_environment=packages)
    plugins = chosen_plugins(workspace.project, *_split(words, plugin_type))
    with app.run_context(workspace) as context:
        locked, failed = lock_definitions(context, plugins, update=update and not packages)
        if packages:
            known = [each for each in plugins if each.name not in failed]
            failed += lock_packages(locked, known, update=update)
        if failed:
            raise InstallError(f"These could not be locked: {', '.join(failed)}.")
        if locked is context and not (packages and any(each.pip_url for each in plugins)):
            hint = "" if update or packages else " --update fetches them anew."
            app.inform(f"There is nothing to lock.{hint}")


@click.command()
@_names
@click.option("--clean", is_flag=True, help="Install afresh rather than upgrade.")
@click.option(
    "--parallelism",
    "-p",
    type=int,
    help="How many to install at once: by default one for each core, and below 1 all.",
)
@click.option("--force", "-f", is_flag=True, help=_FORCE_HELP)
@click.option("--frozen", is_flag=True, help="Install only what `lock --packages` has pinned.")
@click.option("--schedule", "-s", metavar="NAME", help="Only those that this schedule runs.")
@_include_related
@pass_app
def install(
    app: App,
    /,
    words: tuple[str, ...],
    plugin_type: PluginType | None,
    schedule: str | None,
    parallelism: int | None,
    **flags: bool,
) -> None:
    """Install the project's plugins, and upgrade those whose packages are not locked."""
    if flags["frozen"] and flags["include_related"]:
        raise click.UsageError("--include-related may add plugins, which --frozen forbids.")
    workspace = app.workspace()
    project = workspace.project
    plugins = chosen_plugins(project, *_split(words, plugin_type))
    if schedule:
        scheduled = scheduled_plugins(project, project.schedule(schedule))
        plugins = [each for each in plugins if each in scheduled]
    if parallelism is not None and parallelism < 1:
        parallelism = len(plugins)
    with app.run_context(workspace) as context:
        if failed := install_or_upgrade(context, plugins, parallelism=parallelism, **flags):
            raise InstallError(f"These could not be installed: {', '.join(failed)}.")
    if not any(each.pip_url or each.lacks_lock for each in plugins):
        app.inform("There is nothing to install.")


@click.group()
def plugin() -> None:
    """Show the project's plugins."""


@plugin.command("list")
@options.text_or_json
@pass_app
def list_plugins(app: App, output_format: str) -> None:
    """List the project's plugins, with the version of each that is installed."""
    workspace = app.workspace(use_default_environment=False)
    listed = [
        {
            "type": each.type.singular,
            "name": each.name,
            "variant": each.definition.variant,
            "inherit_from": (each.parent or each.definition).name if each.inherits else None,
            "custom": each.is_custom and not each.inherits,
            "pip_url": each.pip_url and hide_url_secrets(each.pip_url),
            "version": installed_version(workspace, each),
            "packages_locked": package_lock_path(workspace.project.root, each).exists(),
        }
        for each in workspace.project.plugins
    ]
    if output_format == "json":
        print_json(listed)
        return
    rows = [
        [
            p["type"],
            p["name"],
            "(custom)" if p["custom"] else p["variant"] or "",
            p["inherit_from"] or "",
            p["version"] or "",
        ]
        for p in listed
    ]
    print_table(["Type", "Name", "Variant", "Inherits from", "Version"], rows)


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
