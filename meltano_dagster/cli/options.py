"""Options that several commands have."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from meltano_dagster.cli.app import App
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.files import read_text
from meltano_dagster.project.plugin import PluginType

F = TypeVar("F", bound=Callable[..., Any])


def _keep_in_app(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None:
        setattr(ctx.ensure_object(App), str(option.name), value)


# The command is not passed such an option. It sets the App's field of its name.
_of_the_app = partial(click.option, expose_value=False, callback=_keep_in_app)


def file_text(ctx: click.Context, _: click.Parameter, name: str | None) -> str | None:
    """A callback that reads the file that is named, from --cwd. A dash is standard input."""
    if name is None:
        return None
    if name != "-":
        path = ctx.ensure_object(App).cwd / name
        if not path.exists():
            raise click.BadParameter(f"There is no file {path}.")
        return read_text(path)
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigurationError("The input is not UTF-8 text.", "Convert it to UTF-8.") from None


def is_cron(expression: str) -> bool:
    """Whether Dagster, which keeps the time, takes a cron expression."""
    from meltano_dagster.orchestration.attributes import dagster_cron  # Slow to import.

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would name a schedule that is only a trial.
        return dagster_cron(expression) is not None


def ignored_flag(name: str) -> Callable[[F], F]:
    """A flag of Meltano's that changes nothing here, and is taken so that scripts keep working."""
    return click.option(name, is_flag=True, hidden=True, expose_value=False)


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def formats(*names: str, about: str) -> Callable[[F], F]:
    """`--format`, which is the first of these by default."""
    choice = click.Choice(names)
    return click.option("--format", "output_format", type=choice, default=names[0], help=about)


def limit(*aliases: str, default: int, of: str) -> Callable[[F], F]:
    kind, about = click.IntRange(min=1), f"The most {of}."
    return click.option(
        "--limit", *aliases, type=kind, default=default, show_default=True, help=about
    )


database_uri = _of_the_app("--database-uri", metavar="URI", help="The system database to use.")
plugin_type = click.option(
    "--plugin-type",
    type=click.Choice([word for each in PluginType for word in (each.singular, each.value)]),
    metavar="TYPE",
    callback=lambda _ctx, _param, value: value and PluginType.named(value),
    help="Choose between plugins that share a name: extractor, loader, utility and so on.",
)
installs = _of_the_app(
    "--install/--no-install",
    "installs",
    default=None,
    help="Whether to install plugins that are missing or outdated. By default, auto_install says.",
)
only_install = _of_the_app("--only-install", is_flag=True, help="Install, and run nothing.")
_refresh_catalog = partial(
    click.option,
    "--refresh-catalog",
    is_flag=True,
    help="Discover even if the extractor has use_cached_catalog.",
)
refresh_catalog = _refresh_catalog(envvar="MELTANO_RUN_REFRESH_CATALOG")
refresh_catalog_of_run = _refresh_catalog()  # A run reads its variables through `run_options`.
pair = stacked(click.argument("extractor"), click.argument("loader"))
skip_mappings = click.option(
    "--skip-mappings",
    is_flag=True,
    help="Go without the mappings that the project always gives the pair.",
)
mappings = click.option(
    "--mapping",
    "mappings",
    multiple=True,
    metavar="NAME",
    help="Use this mapping, in place of those that the project gives the pair.",
)
state_id = click.option("--state-id", help="The pair's state ID, if it runs under another.")
state_id_suffix = click.option(
    "--state-id-suffix", help="End each state ID with this, in place of the environment's suffix."
)
text_or_json = formats("text", "json", about="For people or for programs.")
