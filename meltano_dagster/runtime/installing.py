"""Getting plugins ready to run: their lock files from the Hub, and their packages."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from meltano_dagster.errors import (
    ConfigurationError,
    InstallError,
    Location,
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
    RunCancelledError,
)
from meltano_dagster.masking.secrets import is_named_secret, url_secrets
from meltano_dagster.plugins.environments import PluginEnvironment, version_of
from meltano_dagster.plugins.installer import RunCommand
from meltano_dagster.plugins.lock_files import package_lock_path, save_lock, unlocked_namesakes
from meltano_dagster.processes.guard import Command
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.plugin_reader import find_lock
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import Subject, references
from meltano_dagster.settings.resolver import ResolvedPlugin

if TYPE_CHECKING:
    from meltano_dagster.plugins.hub import Hub
    from meltano_dagster.plugins.package_locks import PackageResolver
    from meltano_dagster.plugins.requirements import PipUrl


class _HasPlugins(Protocol):
    """A block or a request: it names plugins, and can find them again in a reloaded project."""

    @property
    def plugins(self) -> list[Plugin]: ...

    def within(self: _Block, project: MeltanoProject) -> _Block: ...


_Block = TypeVar("_Block", bound=_HasPlugins)


def hub_of(workspace: Workspace) -> Hub:
    from meltano_dagster.plugins.hub import Hub  # Slow to import.

    settings = workspace.resolver.settings
    return Hub(
        settings["hub_url"], auth=settings["hub_url_auth"], api_root=settings["hub_api_root"]
    )


def lock_missing(context: RunContext, plugins: Iterable[Plugin]) -> RunContext:
    """Fetch the lock files that these plugins lack, and return a context that has them."""
    unlocked = [plugin for plugin in plugins if plugin.lacks_lock]
    namesakes = unlocked_namesakes(context.workspace.project, unlocked)
    missing = {plugin.definition: plugin for plugin in (*namesakes, *unlocked)}
    for definition, plugin in missing.items():
        try:
            context.workspace.raise_if_readonly()
            hub = hub_of(context.workspace)
            content = hub.definition(definition.type.value, definition.name, definition.variant)
            write_lock(context, definition, content)
        except (InstallError, ConfigurationError) as error:
            cause = plugin.problem.message if plugin.problem else ""
            raise type(error)(
                f"{cause} It could not be fetched: {error.problem.message}",
                error.problem.hint,
                plugin.location,
            ) from None
    return context.reloaded() if missing else context


def with_locks(context: RunContext, blocks: Sequence[_Block]) -> tuple[RunContext, list[_Block]]:
    """A context that has the blocks' lock files, and the same blocks in its project."""
    locked = lock_missing(context, [plugin for block in blocks for plugin in block.plugins])
    if locked is context:
        return context, list(blocks)
    return locked, [block.within(locked.workspace.project) for block in blocks]


def write_lock(context: RunContext, definition: DefinitionName, content: Mapping[str, Any]) -> None:
    project = context.workspace.project
    was_locked = find_lock(project.root, definition)
    is_default = definition.variant != content["variant"] and not was_locked
    path = save_lock(project, definition, content)
    default = ", the Hub's default," if is_default else ""
    context.inform(
        f"Locked the variant '{content['variant']}'{default} of '{definition.name}' "
        f"in {path.relative_to(project.root)}."
    )


def environment_of(workspace: Workspace, plugin: Plugin) -> PluginEnvironment | None:
    """A plugin's virtual environment, or None if it has no Python package, like a transform."""
    if not plugin.pip_url or plugin.type is PluginType.TRANSFORMS:
        return None
    resolver = workspace.resolver
    pip_url = resolver.expand(
        plugin.pip_url,
        _install_variables(workspace, plugin),
        Subject(f"pip_url of {plugin}", plugin.location),
    )
    try:
        pip_args = tuple(shlex.split(pip_url))
    except ValueError:
        raise ConfigurationError(
            f"The pip_url of {plugin} has a quote that is not closed.", location=plugin.location
        ) from None
    python = plugin.python or resolver.settings["python"]
    return PluginEnvironment(
        _directory_of(workspace, plugin),
        pip_args,
        python and str(python),
        workspace.project.root,
        with_pip=resolver.settings["venv.backend"] == "virtualenv",
        package_lock=package_lock_path(workspace.project.root, plugin),
    )


def installed_version(workspace: Workspace, plugin: Plugin) -> str | None:
    """A plugin's version, such as `0.8.0` or `0.8.0 (1a377d9)`. None if it is not installed."""
    venv = _directory_of(workspace, plugin) / "venv"
    return version_of(venv, plugin.executable) if plugin.pip_url else None


def pip_url_of(workspace: Workspace, plugin: Plugin, environment: PluginEnvironment) -> PipUrl:
    from meltano_dagster.plugins.requirements import PipUrl

    variables = _install_variables(workspace, plugin)
    named = {name: variables.get(name, "") for name in references(plugin.pip_url)}
    secrets = {name: value for name, value in named.items() if is_named_secret(name, value)}
    return PipUrl(environment.pip_args, workspace.project.root, secrets)


def install(
    context: RunContext,
    plugin: Plugin,
    *,
    upgrade: bool = False,
    clean: bool = False,
    force: bool = False,
    frozen: bool = False,
) -> bool:
    """Make a plugin's environment current, and tell whether that took any work.

    With `frozen`, it gets exactly the packages of its package lock, or is left as it is.
    """
    environment = environment_of(context.workspace, plugin)
    if environment is None or (environment.is_current() and not (upgrade or clean)):
        return False
    if frozen and not environment.is_pinned:
        raise ConfigurationError(
            f"The packages of the {plugin} are not locked.",
            _lock_hint(plugin),
            plugin.location,
            code="unpinned",
        )
    context.inform(f"Installing the {plugin}.")
    pinned = partial(_pinned_arguments, context, plugin, environment, force=force, frozen=frozen)
    environment.install(
        _installer(context, plugin, environment, "installed"),
        upgrade=upgrade,
        clean=clean,
        force=force,
        pinned=pinned if environment.is_pinned else None,
        wait=context.waiter(f"another install of the {plugin}"),
    )
    return True


def package_resolver(
    context: RunContext, plugin: Plugin, environment: PluginEnvironment
) -> PackageResolver:
    from meltano_dagster.plugins.package_locks import PackageResolver

    return PackageResolver(
        environment,
        pip_url_of(context.workspace, plugin, environment),
        _installer(context, plugin, environment, "resolved into packages"),
        context.guard.private_directory(),
    )


def _pinned_arguments(
    context: RunContext,
    plugin: Plugin,
    environment: PluginEnvironment,
    *,
    force: bool,
    frozen: bool,
) -> list[str]:
    """The installer's arguments for a package lock, with as few departures from it as need be."""
    from meltano_dagster.plugins.package_locks import PackageLock

    path = package_lock_path(context.workspace.project.root, plugin)
    lock, resolver = PackageLock.read(path), package_resolver(context, plugin, environment)
    needed = resolver.resolve(lock)
    if changes := needed.changes_from(lock):
        lines = [f"The package lock does not cover what the {plugin} needs:", *changes]
        problem = Problem(
            "\n  ".join(lines), _lock_hint(plugin), Location(path), code="package-lock"
        )
        if frozen:
            raise ConfigurationError.of(problem)
        context.warn(problem)
    return resolver.install_arguments(needed, force=force)


def _lock_hint(plugin: Plugin) -> str:
    return f"Run `meltano-dagster lock --packages {shlex.quote(plugin.name)}`, and commit the file."


def _installer(
    context: RunContext, plugin: Plugin, environment: PluginEnvironment, outcome: str
) -> RunCommand:
    """What runs uv and pip for a plugin. `outcome` completes "It could not be ..." if they fail."""
    workspace = context.workspace
    context.masker.add(secret for word in environment.pip_args for secret in url_secrets(word))
    context.warn_of_settings()
    variables = _install_variables(workspace, plugin)

    def run(argv: Sequence[str]) -> None:
        command = Command("uv", argv, variables, workspace.project.root)
        try:
            context.chain([command], log=lambda _, text: context.emit(Notice("debug", text))).run()
        except PluginFailedError as error:
            of_lock = ", or renew its packages with `meltano-dagster lock --packages --update`"
            raise InstallError(
                f"The {plugin} could not be {outcome}: {error}",
                f"Check its pip_url and its python{of_lock * environment.is_pinned}.",
                plugin.location,
            ) from None

    return run


def install_missing(context: RunContext, plugins: Iterable[Plugin]) -> None:
    automatic = context.workspace.resolver.settings["auto_install"]
    may_install = automatic if context.installs is None else context.installs
    for plugin in plugins:
        if may_install:
            install(context, plugin)
        elif environment := environment_of(context.workspace, plugin):
            _use_as_it_is(context, plugin, environment)


def _use_as_it_is(context: RunContext, plugin: Plugin, environment: PluginEnvironment) -> None:
    """Make an environment usable without installing, even if the project has moved since."""
    hint = f"Run `meltano-dagster install {shlex.quote(plugin.name)}` where the project will run."
    python = environment.bin / "python"
    if python.is_symlink() and not python.exists():
        raise InstallError(
            f"The {plugin} was installed with {python.resolve()}, which is not on this machine.",
            hint,
            plugin.location,
            code="installed-elsewhere",
        )
    try:
        if environment.adopt_if_moved(context.waiter(f"another install of the {plugin}")):
            context.inform(f"The {plugin} was installed in another folder, and now runs from here.")
    except RunCancelledError:
        raise
    except MeltanoDagsterError as error:
        raise InstallError(
            f"The {plugin} was installed in another folder, and its scripts cannot be pointed at "
            f"this one. {error.problem.message}",
            hint,
            plugin.location,
            code="installed-elsewhere",
        ) from None


def ready(context: RunContext, plugin: Plugin) -> ResolvedPlugin:
    """Resolve a plugin on its own, and install it if need be."""
    resolved = context.resolve(plugin)
    install_missing(context, [plugin])
    return resolved


def install_plugins(
    context: RunContext,
    plugins: Iterable[Plugin],
    *,
    parallelism: int | None = None,
    **options: bool,
) -> dict[Plugin, MeltanoDagsterError]:
    """`install` several at once. Report each failure as it happens, and return them all."""
    from concurrent.futures import ThreadPoolExecutor  # Slow to import.

    sharing: dict[tuple[str, str], list[Plugin]] = {}
    for plugin in plugins:
        sharing.setdefault((plugin.type, plugin.directory_name), []).append(plugin)
    failures: dict[Plugin, MeltanoDagsterError] = {}

    def install_shared(group: list[Plugin]) -> None:
        try:
            if install(context, group[0], **options):
                context.inform(f"Installed the {group[0]}.")
        except MeltanoDagsterError as error:
            failures.update(dict.fromkeys(group, error))
            if not context.cancellation.reason:
                context.report(error)

    with ThreadPoolExecutor(parallelism or os.cpu_count()) as pool:
        list(pool.map(install_shared, sharing.values()))
    context.cancellation.raise_if_requested()
    return failures


def _directory_of(workspace: Workspace, plugin: Plugin) -> Path:
    return workspace.directory / plugin.type.value / plugin.directory_name


def _install_variables(workspace: Workspace, plugin: Plugin) -> dict[str, str]:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"MELTANO__PYTHON_VERSION": version, **workspace.resolver.plugin(plugin).variables}
