"""dbt as a process: in its own environment, with its plugin's settings and its packages."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from meltano_dagster.dbt import commands, fingerprints
from meltano_dagster.dbt.commands import option, with_options
from meltano_dagster.dbt.fingerprints import packages_fingerprint
from meltano_dagster.dbt.log import LogReader
from meltano_dagster.dbt.manifest import without_secrets
from meltano_dagster.dbt.project import DbtPaths, is_writable
from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, PluginFailedError
from meltano_dagster.files import read_json, write_atomically
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import DbtNodeEnded
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.launching import launch_command, process_variables
from meltano_dagster.settings.expansion import expand
from meltano_dagster.settings.resolver import ResolvedPlugin

_MARKER = ".meltano-dagster-packages"


@dataclass(frozen=True)
class DbtPackages:
    paths: DbtPaths

    def are_current(self) -> bool:
        if (wanted := self._description()) is None:
            return True
        try:
            return (self.paths.packages / _MARKER).read_text() == wanted
        except OSError:
            return False

    def mark_as_current(self) -> None:
        if description := self._description():
            with suppress(MeltanoDagsterError):
                write_atomically(self.paths.packages / _MARKER, description)

    def installed(self) -> list[str]:
        """A local package is a link, which in a copy of the project still leads to the original."""
        folders = sorted(path for path in self.paths.packages.glob("*") if path.is_dir())
        return [os.path.relpath(folder.resolve(), self.paths.project) for folder in folders]

    def _description(self) -> str | None:
        """What is declared and what is there."""
        declared = packages_fingerprint(self.paths.project, self.paths.variables)
        return declared and "\n".join([declared, *self.installed(), ""])


PARSE_CACHE = "partial_parse.msgpack"
_MANIFEST = "manifest.json"
_FRESHNESS = "sources.json"
_SKIP_PRE_INVOKE = "DBT_EXT_SKIP_PRE_INVOKE"
_RUN_RESULTS = "run_results.json"
# Raise it when what `parse` keeps changes, so that the next `prepare` parses again.
_KEPT_FORMAT = "2"


@dataclass(frozen=True)
class Dbt:
    context: RunContext
    resolved: ResolvedPlugin

    @cached_property
    def variables(self) -> dict[str, str]:
        return process_variables(self.context.workspace, self.resolved)

    @cached_property
    def project_arguments(self) -> list[str]:
        """What our own calls of dbt need, to mean the same project as the plugin's commands."""
        options = commands.project_options(self.resolved.plugin)
        expanded = expand(options, self.variables, lambda _: None)
        return [word for flag, value in expanded.items() if value for word in (flag, value)]

    @cached_property
    def paths(self) -> DbtPaths:
        workspace = self.context.workspace
        return DbtPaths(workspace, self.resolved, self.variables, self.project_arguments)

    @property
    def project_directory(self) -> Path:
        return self.paths.project

    @property
    def _packages(self) -> DbtPackages:
        return DbtPackages(self.paths)

    def fingerprint(self) -> str:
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
        if commands.uses_invoker(self.resolved.plugin, name) and self._user_skips() is None:
            if commands.needs_packages(command.argv[1:]):
                self.install_packages()
            return replace(command, env={**command.env, _SKIP_PRE_INVOKE: "true"})
        return command

    def run(self, arguments: Sequence[str], name: str | None) -> None:
        if self.context.reports_assets:
            self._run_reporting(arguments, name)
            return
        command = self.command(arguments, name)
        with holding(self.context, self.files(command)):
            self.context.chain([command]).run()
        self._note_packages(command)

    def _run_reporting(self, arguments: Sequence[str], name: str | None) -> None:
        """Run with a JSON log, and emit an event for each node that ends."""
        command = self._direct(arguments, name)
        if commands.needs_packages(command.argv[1:]):
            self._before_reporting()
        command = _given(command, log_format="json")
        # dbt hides these in its log, but not always in its results.
        secrets = (v for k, v in command.env.items() if k.startswith(fingerprints.SECRET_PREFIX))
        self.context.masker.add(filter(str.strip, secrets))
        usual, private = self.paths.target(command.argv[1:]), None
        if commands.builds(command.argv[1:]):
            # Two steps at once must not write each other's compiled SQL and results.
            private = self._private_target()
            command = _redirected(command, usual, private)
        reader = LogReader(lambda e: self.context.emit(DbtNodeEnded(e)))
        chain = self.context.chain([command])
        chain.output = lambda block: chain.stages[0].log_data(reader.read(block))
        try:
            with holding(self.context, self.files(command)), _finishing(reader, private, usual):
                chain.run()
        except PluginFailedError:
            if not reader.faults():  # They say more than dbt's last lines do.
                raise
        if faults := reader.faults():  # dbt 1.9.0 exits with 0 when only some batches fail.
            raise PluginFailedError(f"'{command.name}' failed in these nodes.\n{faults}")
        self._note_packages(command)

    def _private_target(self) -> Path:
        target = self.context.guard.private_directory()
        kept = self.context.workspace.dbt_directory(self.resolved.plugin.name) / PARSE_CACHE
        with suppress(OSError):
            if (cached := kept.read_bytes()).startswith(self._cache_header):
                (target / PARSE_CACHE).write_bytes(cached.removeprefix(self._cache_header))
        return target

    @property
    def _cache_header(self) -> bytes:
        """dbt's cache has the whole path of each seed, so ours begins with where it was made."""
        return b"1\0%s\0" % os.fsencode(self.project_directory)

    def parse(self) -> Path:
        """Return a private folder that holds the manifest, masked, and the next parse cache."""
        target = self._private_target()
        # Before 1.5, `dbt parse` writes no manifest, and `dbt ls` does.
        for arguments in (["parse"], ["--quiet", "ls"]):
            command = self._direct([*arguments, *self.project_arguments], None)
            command = _given(command, target_path=target, write_json="true", use_colors="false")
            self.context.chain([command]).run()
            if (target / _MANIFEST).exists():
                break
        else:
            raise ConfigurationError(
                f"The {self.resolved.plugin} wrote no manifest.",
                "Use dbt 1.2 or later, and no `target-path` that overrides DBT_TARGET_PATH.",
            )
        manifest = without_secrets(read_json(target / _MANIFEST), self.context.masker.mask)
        write_atomically(target / _MANIFEST, json.dumps(manifest))
        if (cache := target / PARSE_CACHE).exists():
            write_atomically(cache, self._cache_header + cache.read_bytes())
        return target

    def install_packages(self) -> None:
        """Run `dbt deps`, but only if the packages have changed or are missing."""
        # Who sets `skip_pre_invoke` or makes them read-only looks after them, once there are any.
        is_looked_after = self._user_skips() or not is_writable(self.paths.packages)
        if self._packages.are_current() or (is_looked_after and self._packages.installed()):
            return
        with holding(self.context, [self.paths.packages]):
            if not self._packages.are_current():
                command = self._direct(["deps", *self.project_arguments], None)
                self.context.chain([command]).run()
                self._note_packages(command)

    def _note_packages(self, command: Command) -> None:
        if commands.installs_packages(command.argv[1:]):
            self._packages.mark_as_current()

    def _before_reporting(self) -> None:
        skips = self._user_skips()
        if skips is None:
            self.install_packages()
        elif not skips:
            for subcommand in ("clean", "deps"):
                self.context.chain(
                    [self._direct([subcommand, *self.project_arguments], None)]
                ).run()

    def _user_skips(self) -> bool | None:
        """What the user set `skip_pre_invoke` to, if anything."""
        if not self.paths.has_invoker:
            return None
        settings = self.resolved.settings
        setting = settings.definition("skip_pre_invoke")
        if setting and not (value := settings.resolve(setting)).is_default:
            return str(value.value).lower() == "true"
        given = self.resolved.variables.get(_SKIP_PRE_INVOKE)
        return None if given is None else given.lower() == "true"

    def _direct(self, arguments: Sequence[str], name: str | None) -> Command:
        """dbt itself: `dbt_invoker` moves its log to stderr, and dies of a line over 64 KiB."""
        command = self._launch(arguments, name)
        if not commands.uses_invoker(self.resolved.plugin, name):
            return command
        # The invoker, too, takes dbt from PATH and runs it in the project's folder.
        folder = self.paths.configured_project
        direct = replace(command, argv=["dbt", *command.argv[1:]], cwd=folder)
        return _given(direct, project_dir=folder)

    def _launch(self, arguments: Sequence[str], name: str | None) -> Command:
        command = launch_command(self.context, self.resolved, arguments, command=name)
        return _given(command, **self.paths.spare_folders(command.argv[1:]))

    def files(self, command: Command) -> list[Path]:
        """The DuckDB or SQLite files that a command opens."""
        if not commands.may_connect(command.argv[1:]):
            return []
        return files_written(self.context.workspace, self.resolved, self.project_directory)


def _given(command: Command, **options: object) -> Command:
    return replace(command, env=with_options(command.env, **options))


def _redirected(command: Command, usual: Path, private: Path) -> Command:
    """Have dbt write to a private target, and still find what earlier commands left for it."""
    arguments = command.argv[1:]
    with suppress(OSError):  # `source_status:fresher` selects by it.
        shutil.copyfile(usual / _FRESHNESS, private / _FRESHNESS)
    if commands.subcommand(arguments) == "retry" and not option("state", arguments, command.env):
        command = _given(command, state=usual)
    if option("target-path", arguments, {}):
        command = replace(command, argv=[*command.argv, "--target-path", str(private)])
    return _given(command, target_path=private)


@contextmanager
def _finishing(reader: LogReader, private: Path | None, usual: Path) -> Iterator[None]:
    """Read the results, and leave them where `dbt retry` or the next task of a job looks."""
    try:
        yield
    finally:
        reader.finish(private and private / _RUN_RESULTS)
        if private:
            with suppress(OSError, MeltanoDagsterError):
                for name in (_RUN_RESULTS, _MANIFEST):
                    write_atomically(usual / name, (private / name).read_bytes())
