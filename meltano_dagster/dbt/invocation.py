"""dbt as a process: in its own environment, with its plugin's settings and its packages."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path

import yaml
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.dbt import commands, fingerprints
from meltano_dagster.dbt.commands import with_options
from meltano_dagster.dbt.project import DbtPaths, is_writable, lenient_text
from meltano_dagster.dbt.results import (
    modified_at,
    read_results,
    results_file,
)
from meltano_dagster.dbt.secrets import PARSE_CACHE, masking_files
from meltano_dagster.dbt.selection import Selections
from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import (
    MeltanoDagsterError,
    PluginFailedError,
)
from meltano_dagster.files import write_atomically
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import DbtNodeEnded
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.launching import launch_command, process_variables
from meltano_dagster.runtime.results import BuildResult, Origin, record
from meltano_dagster.settings.expansion import expand
from meltano_dagster.settings.resolver import ResolvedPlugin

_PACKAGES_MARKER = ".meltano-dagster-packages"
_SKIP_PRE_INVOKE = "DBT_EXT_SKIP_PRE_INVOKE"
# Raise it when what is kept of a parse changes, so that the next `prepare` parses again.
_KEPT_FORMAT = "3"


class Dbt(Struct, frozen=True, dict=True):
    """One dbt plugin, ready to be run."""

    context: RunContext
    resolved: ResolvedPlugin

    @cached_property
    def variables(self) -> dict[str, str]:
        return process_variables(self.context.workspace, self.resolved)

    @cached_property
    def project_arguments(self) -> list[str]:
        """What our own calls of dbt need, to mean the same project as the plugin's commands."""
        options = commands.project_options(self.resolved.plugin)
        return commands.as_words(expand(options, self.variables))

    def arguments_with(self, variables: Mapping[str, str]) -> list[str]:
        """The project's arguments, with more values for `var()`. dbt takes only one `--vars`."""
        options = commands.project_flags(self.project_arguments)
        with suppress(yaml.YAMLError, TypeError):  # dbt says what is wrong with the user's own.
            if variables:
                merged = {**yaml.safe_load(options.get("--vars", "{}")), **variables}
                options["--vars"] = yaml.safe_dump(merged, default_flow_style=True, width=math.inf)
        return commands.as_words(options)

    @cached_property
    def selections(self) -> Selections:
        project, plugin = self.context.workspace.project, self.resolved.plugin
        return Selections.of(project, plugin, self.variables, self.project_directory)

    @cached_property
    def paths(self) -> DbtPaths:
        workspace = self.context.workspace
        return DbtPaths(workspace, self.resolved, self.variables, self.project_arguments)

    @property
    def project_directory(self) -> Path:
        return self.paths.project

    def fingerprint(self) -> str:
        """A hash of all that decides what `dbt parse` and `dbt ls` give."""
        profiles = self.paths.profiles_in_use
        files = fingerprints.manifest_fingerprint(self.project_directory, profiles, self.variables)
        # Another version of dbt writes another manifest.
        environment = environment_of(self.context.workspace, self.resolved.plugin)
        packages = (
            environment.venv.glob("lib/*/site-packages/dbt*.dist-info") if environment else ()
        )
        words = [
            _KEPT_FORMAT,
            files,
            repr(self.selections),
            *self.project_arguments,
            *sorted(path.stem for path in packages),
        ]
        return hashlib.sha256(os.fsencode(" ".join(words))).hexdigest()

    def preamble(self) -> list[str]:
        """The commands that `elt` runs before `run`, of those that the plugin has."""
        # The invoker has a preamble of its own, and both commands only change the project.
        if self.paths.has_invoker or not is_writable(self.paths.packages):
            return []
        return [name for name in ("clean", "deps") if name in self.resolved.plugin.commands]

    def command(self, arguments: Sequence[str], name: str | None) -> Command:
        """The command as Meltano would start it, but for `dbt_invoker`'s needless preamble."""
        command = self._launch(arguments, name)
        if commands.uses_invoker(self.resolved.plugin, name) and self._skip_pre_invoke() is None:
            if commands.needs_packages(command.argv[1:]):
                self.install_packages()
            return replace(command, env={**command.env, _SKIP_PRE_INVOKE: "true"})
        return command

    def run(self, arguments: Sequence[str], name: str | None) -> None:
        """Run the plugin's command `name`, or dbt itself if that is None, outside Dagster."""
        command = self.command(arguments, name)
        with self.running(command):
            self.context.chain([command]).run()
        self.mark_packages(command)

    @contextmanager
    def running(self, command: Command) -> Iterator[None]:
        """What surrounds a command outside Dagster: its locks, its masking and its results."""
        nodes: list[DbtNodeEnded] = []
        paths = self.paths_of(command)
        target = paths.target
        results = results_file(command, target)
        with self.holding_files(command):
            before = modified_at(results)
            try:
                with masking_files(self.context, command, paths.logs, target):
                    yield
            finally:
                if results and modified_at(results) != before:
                    nodes += read_results(results)
                    self._record(command, target, nodes)
        # dbt 1.9.0 exits with 0 when only some of a model's batches fail.
        if partial := [node.unique_id for node in nodes if node.status == "partial success"]:
            raise PluginFailedError(f"'{command.name}' failed in batches of {', '.join(partial)}.")

    def _record(self, command: Command, target: Path, nodes: Sequence[DbtNodeEnded]) -> None:
        """Keep the results for the sensor, unless other tables were built than the assets'."""
        context, plugin = self.context, self.resolved.plugin
        if not nodes or self.paths_of(command).warehouse != self.paths.warehouse:
            return
        is_prepared = context.workspace.prepared_directory.is_dir()
        if plugin.annotations.include_metadata and is_prepared and not context.cancellation.reason:
            nodes = self.with_metadata(command, target, nodes)
        masked = tuple(node.masked(context.masker.mask) for node in nodes)
        record(context, BuildResult(Origin.of(context), plugin.name, masked))

    def with_metadata(
        self, command: Command, target: Path, nodes: Sequence[DbtNodeEnded]
    ) -> list[DbtNodeEnded]:
        """The nodes, with the row counts, columns and lineage that could be fetched for them."""
        if not any(node.was_built for node in nodes):
            return list(nodes)
        from meltano_dagster.dbt.columns import described  # Slow to import.

        return described(self, command, target, nodes)

    def direct(
        self, arguments: Sequence[str], name: str | None = None, **options: object
    ) -> Command:
        """The command without `dbt_invoker`, which logs to stderr and dies of a long line."""
        command = self._launch(arguments, name)
        if commands.uses_invoker(self.resolved.plugin, name):
            # The invoker, too, takes dbt from PATH and runs it in the project's folder.
            folder = self.paths.configured_project
            command = replace(command, argv=["dbt", *command.argv[1:]], cwd=folder)
            command = with_options(command, project_dir=folder)
        return with_options(command, **options)

    def execute(
        self,
        command: Command,
        target: Path | None = None,
        read: Callable[[bytes], str] | None = None,
    ) -> None:
        """Run one process of dbt. `read` takes its standard output, and returns what to show."""
        chain = self.context.chain([command])
        if read:
            chain.output = lambda block: chain.links[0].log_data(read(block))
        with masking_files(self.context, command, self.paths_of(command).logs, target):
            chain.run()

    def paths_of(self, command: Command) -> DbtPaths:
        return replace(self.paths, arguments=command.argv[1:])

    def holding_files(self, command: Command) -> AbstractContextManager[None]:
        """The locks of the DuckDB or SQLite files that a command opens."""
        if not commands.may_connect(command.argv[1:]):
            return nullcontext()
        files = files_written(self.context.workspace, self.resolved, self.project_directory)
        return holding(self.context, files)

    def private_target(self) -> Path:
        """A target folder that ends with the run, and starts with the last `prepare`'s cache."""
        target = self.context.guard.private_directory()
        kept = self.context.workspace.dbt_directory(self.resolved.plugin.name) / PARSE_CACHE
        with suppress(OSError):
            cached = kept.read_bytes()
            if cached.startswith(self.cache_header):
                (target / PARSE_CACHE).write_bytes(cached.removeprefix(self.cache_header))
        return target

    @property
    def cache_header(self) -> bytes:
        """The start of a kept cache, which says where it was made: it has each seed's full path."""
        return b"1\0%s\0" % os.fsencode(self.project_directory)

    def install_packages(self) -> None:
        """Run `dbt deps`, but only if the packages have changed or are missing."""
        paths = self.paths
        # Who sets `skip_pre_invoke` or makes them read-only looks after them, once there are any.
        is_looked_after = self._skip_pre_invoke() or not is_writable(paths.packages)
        if _has_current_packages(paths) or (is_looked_after and _installed_packages(paths)):
            return
        with holding(self.context, [paths.packages]):
            if not _has_current_packages(paths):
                command = self.direct(["deps", *self.project_arguments])
                self.execute(command)
                self.mark_packages(command)

    def mark_packages(self, command: Command) -> None:
        """After a command that has installed the packages, note that they are current."""
        if not commands.installs_packages(command.argv[1:]):
            return
        if description := _packages_description(self.paths):
            with suppress(MeltanoDagsterError):
                write_atomically(self.paths.packages / _PACKAGES_MARKER, description)

    def pre_invoke(self) -> None:
        """Do what `dbt_invoker` would before a command, since Dagster's steps go round it."""
        skips = self._skip_pre_invoke()
        if skips is None:
            self.install_packages()
        elif not skips:
            for subcommand in ("clean", "deps"):
                self.execute(self.direct([subcommand, *self.project_arguments]))

    def _skip_pre_invoke(self) -> bool | None:
        """What the user set `skip_pre_invoke` to, if anything."""
        if not self.paths.has_invoker:
            return None
        settings, given = self.resolved.settings, self.resolved.variables.get(_SKIP_PRE_INVOKE)
        setting = settings.definition("skip_pre_invoke")
        if setting and not settings.resolve(setting).is_default:
            given = str(settings[setting.name])
        return None if given is None else given.lower() == "true"

    def _launch(self, arguments: Sequence[str], name: str | None) -> Command:
        command = launch_command(self.context, self.resolved, arguments, command=name)
        # dbt hides these in its log, but not always in its results.
        secrets = (v for k, v in command.env.items() if k.startswith(fingerprints.SECRET_PREFIX))
        self.context.masker.add(filter(str.strip, secrets))
        return with_options(command, **self.paths_of(command).spare_folders)


def _has_current_packages(paths: DbtPaths) -> bool:
    wanted = _packages_description(paths)
    return wanted is None or lenient_text(paths.packages / _PACKAGES_MARKER) == wanted


def _packages_description(paths: DbtPaths) -> str | None:
    """The marker's text: what is declared and what is installed, if anything is declared."""
    declared = fingerprints.packages_fingerprint(paths.project, paths.variables)
    return declared and "\n".join([declared, *_installed_packages(paths), ""])


def _installed_packages(paths: DbtPaths) -> list[str]:
    """The packages' real folders, since a local one is a link that a copy does not move."""
    folders = sorted(path for path in paths.packages.glob("*") if path.is_dir())
    return [os.path.relpath(folder.resolve(), paths.project) for folder in folders]
