"""The `config` command, which shows and changes settings."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from itertools import islice
from typing import Any

import click
from msgspec.structs import replace

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.masking.masker import Masker
from meltano_dagster.masking.secrets import is_named_secret, looks_secret, redact
from meltano_dagster.operations.configure import Configurator
from meltano_dagster.operations.invoke import locked_plugin, try_extractor
from meltano_dagster.project.keys import nest
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import find_plugin_or_mapping
from meltano_dagster.project.setting import Setting
from meltano_dagster.runtime.installing import ready
from meltano_dagster.settings.sources import Store
from meltano_dagster.settings.values import Settings

_STORES = {"auto": None, "meltano_yml": Store.FILE, "dotenv": Store.DOTENV, "db": Store.DATABASE}
_OPTIONS_WITH_VALUES = ("--plugin-type", "--format", "--database-uri")


class _EitherOrder(click.Group):
    """A group that takes `config set PLUGIN` and, as Meltano 3 does, `config PLUGIN set`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words, flags, rest = list[str](), list[str](), list(args)
        while rest and len(words) < 2 and not (words and words[0] in self.commands):
            word = rest.pop(0)
            if not word.startswith("-"):
                words.append(word)
            else:
                flags += [word, *([rest.pop(0)] if word in _OPTIONS_WITH_VALUES and rest else [])]
        if words and words[0] not in self.commands:
            words = [words[1] if len(words) == 2 else "print", words[0]]
        return super().parse_args(ctx, [*words, *flags, *rest])


@click.group(cls=_EitherOrder)
def config() -> None:
    """Show and change the settings of a plugin, or of the project itself as `meltano`.

    The default environment is passed over: name one with --environment to act on it.
    The plugin may come before the subcommand, and `config PLUGIN` prints. Edits are atomic, and
    keep a file's comments, order and anchors.
    """


_subject = options.stacked(
    click.argument("name", metavar="PLUGIN"),
    click.option("--safe/--unsafe", default=True, help="Whether to hide secrets."),
    options.plugin_type,
    options.database_uri,
    pass_app,
)
_extras = click.option("--extras", is_flag=True, help="Act on the extras instead of the settings.")
_store = click.option(
    "--store",
    type=click.Choice(list(_STORES)),
    default="auto",
    callback=lambda _ctx, _param, value: _STORES[value],
    help="Where the value is kept. With auto, secrets go to .env and the rest to meltano.yml.",
)


@config.command("print")
@options.formats("json", "env", about="As JSON or as variables.")
@_extras
@_subject
def print_(app: App, /, output_format: str, extras: bool, safe: bool, **subject: Any) -> None:
    """Print the settings as the plugin gets them."""
    configurator = _configurator(app, **subject)
    settings, plugin = configurator.current_settings, configurator.plugin
    if output_format == "env":
        for name, value in settings.as_variables(extras=extras, safe=safe).items():
            click.echo(f"{name}={_quoted(value)}")
    elif extras:
        print_json({v.setting.name: v.value for v in settings.values(extras=True, safe=safe)})
    elif plugin is None:
        print_json(nest(settings.flat(safe=safe)))
    elif plugin.active_mapping:
        resolver = configurator.workspace.resolver
        resolved = resolver.plugin(plugin)
        masker = Masker([*resolver.secrets(), *resolved.secrets()])
        print_json(masker.mask_values(resolved.config()) if safe else resolved.config())
    elif plugin.type.is_singer:
        print_json(settings.config(safe=safe))
    else:
        print_json(settings.flat(safe=safe))
    _show_warnings(app, configurator)


@config.command("list")
@click.option("--filter", "text", default="", help="Only settings whose names hold this text.")
@options.ignored_flag("--all")  # All are always listed.
@_extras
@_subject
def list_(app: App, /, text: str, extras: bool, safe: bool, **subject: Any) -> None:
    """List each setting with its variables, its value, its source and what that shadows."""
    configurator = _configurator(app, **subject)
    settings = configurator.current_settings
    for setting in settings.definitions.values():
        if setting.is_extra == extras and text.lower() in setting.name.lower():
            click.echo(describe(settings, setting, safe=safe))
    _show_warnings(app, configurator)


# With -h, a value such as -xh9 would show the help and be lost.
@config.command(
    "set", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]}
)
@_subject
@click.argument("words", nargs=-1, metavar="SETTING... VALUE")
@click.option("--interactive", is_flag=True, help="Ask for the value of each setting.")
@click.option(
    "--from-file", metavar="FILE", callback=options.file_text, help="Read the value; - is stdin."
)
@_extras
@_store
def set_(
    app: App,
    /,
    words: tuple[str, ...],
    interactive: bool,
    from_file: str | None,
    extras: bool,
    store: Store | None,
    safe: bool,
    **subject: Any,
) -> None:
    """Set a value. Several names before it make a nested key."""
    if flag := next((word for word in words[:-1] if word.startswith("--")), None):
        raise click.NoSuchOption(flag.partition("=")[0])
    if interactive or not words:
        _ask(app, subject, store, only=".".join(words), extras=extras, safe=safe)
    elif from_file is not None:
        _set(app, _configurator(app, **subject), ".".join(words), from_file.strip(), store)
    elif len(words) == 1:
        raise click.UsageError("Give the setting's name and then its value, or use --interactive.")
    else:
        _set(app, _configurator(app, **subject), ".".join(words[:-1]), words[-1], store)


@config.command()
@_subject
@click.argument("words", nargs=-1, required=True, metavar="SETTING...")
@_store
def unset(
    app: App, /, words: tuple[str, ...], store: Store | None, safe: bool, **subject: Any
) -> None:
    """Remove a value from every store, or from one."""
    configurator = _configurator(app, **subject)
    configurator.unset(".".join(words), store)
    if doubt := configurator.doubt_about(".".join(words)):
        app.warn(doubt)
    else:
        click.echo(f"The setting '{'.'.join(words)}' of {configurator.settings.owner} was unset.")


@config.command()
@click.confirmation_option(prompt="Remove all of its values?", help="Do not ask first.")
@_store
@_subject
def reset(app: App, /, store: Store | None, safe: bool, **subject: Any) -> None:
    """Remove all of a plugin's values and extras from every store, or from one."""
    configurator = _configurator(app, **subject)
    configurator.reset(store)
    click.echo(f"The settings of {configurator.settings.owner} were reset.")


@config.command()
@options.installs
@options.only_install
@_subject
def test(app: App, name: str, plugin_type: PluginType | None, safe: bool) -> None:
    """Run an extractor until its first record."""
    workspace = app.workspace(use_default_environment=False)
    with app.run_context(workspace) as context:
        context, plugin = locked_plugin(context, name, plugin_type)
        if app.only_install:
            ready(context, plugin)
            return
        try_extractor(context, plugin)
    click.echo(f"The settings of '{name}' work: it sent a record.")


def _configurator(app: App, name: str, plugin_type: PluginType | None) -> Configurator:
    workspace = app.workspace(use_default_environment=False)
    if name == "meltano" and not workspace.project.find_plugin(name):
        return Configurator(workspace, None)
    if find_plugin_or_mapping(workspace.project, name, plugin_type).lacks_lock:
        with app.run_context(workspace) as context:
            locked_plugin(context, name, plugin_type)
        workspace = app.workspace(use_default_environment=False)
    return Configurator(workspace, find_plugin_or_mapping(workspace.project, name, plugin_type))


def _set(app: App, configurator: Configurator, name: str, text: str, store: Store | None) -> None:
    store, variables = configurator.set(name, text, store)
    click.echo(f"The setting '{name}' of {configurator.settings.owner} was set in {store.value}.")
    if variables:
        click.echo(f"It refers to {', '.join(variables)} in .env, which holds the secret.")
    if doubt := configurator.doubt_about(name):
        app.warn(doubt)
    with configurator.workspace.reloaded() as workspace:
        plugin = configurator.plugin
        after = Configurator(
            workspace, plugin and workspace.project.plugin(plugin.name, plugin.type)
        )
        try:
            if shadow := after.shadow_of(name, store):
                is_rotated = shadow.store is Store.ROTATED
                message = (
                    f"That value has been replaced by {shadow}. To use it all the same, "
                    "forget that one with `config unset --store=db`."
                    if is_rotated
                    else f"That value is not used, since {shadow} comes before it."
                )
                app.warn(Problem(message, code="value-not-used"))
        except ConfigurationError as error:
            app.warn(replace(error.problem, code="setting"))


def _ask(
    app: App, subject: dict[str, Any], store: Store | None, *, only: str, extras: bool, safe: bool
) -> None:
    settings = _configurator(app, **subject).settings
    asked = [s for s in settings.definitions.values() if s.is_extra == extras and not s.hidden]
    if only:
        asked = [settings.definition(only) or Setting(only, custom=True)]
    click.echo("Press Enter to keep a value as it is, or Ctrl-C to stop.")
    for setting in asked:
        configurator = _configurator(app, **subject)
        click.echo(f"\n{describe(configurator.current_settings, setting, safe=safe)}")
        hidden = (setting.sensitive or looks_secret(setting.name)) and sys.stdin.isatty()
        while text := click.prompt("New value", "", show_default=False, hide_input=hidden):
            try:
                _set(app, configurator, setting.name, text, store)
                break
            except ConfigurationError as error:
                app.reporter.fail(error)


def _quoted(value: str) -> str:
    """Quote a value as Meltano does or, if it has an apostrophe, so that a shell can read it."""
    if "'" not in value:
        return f"'{value}'"
    return '"' + re.sub(r'["\\$`]', r"\\\g<0>", value) + '"'


def _show_warnings(app: App, configurator: Configurator) -> None:
    for problem in configurator.workspace.resolver.warnings:
        app.warn(problem)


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
