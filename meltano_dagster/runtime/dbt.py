"""Running dbt: in its own environment, with its plugin's settings."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from meltano_dagster.dbt import commands, inputs
from meltano_dagster.dbt.log import LogReader
from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, PluginFailedError
from meltano_dagster.files import write_atomically
from meltano_dagster.processes.guard import Command
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.events import DbtNodeEnded
from meltano_dagster.runtime.file_locks import files_written, holding
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.launching import launch_command, process_variables
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.settings.expansion import expand
from meltano_dagster.settings.resolver import ResolvedPlugin

PARSE_CACHE = "partial_parse.msgpack"
_SKIP_PRE_INVOKE = "DBT_EXT_SKIP_PRE_INVOKE"
_RUN_RESULTS = "run_results.json"
_PACKAGES_MARKER = ".meltano-dagster-packages"


@dataclass(frozen=True)
class Dbt:
    runner: Runner
    resolved: ResolvedPlugin

    @cached_property
    def variables(self) -> dict[str, str]:
        return process_variables(self.runner.workspace, self.resolved)

    @cached_property
    def project_arguments(self) -> list[str]:
        """What our own calls of dbt need, to mean the same project as the plugin's commands."""
        return [word for option in self._options.items() for word in option]

    @cached_property
    def project_directory(self) -> Path:
        named = self._options.get("--project-dir")
        return (self._start_directory / named).resolve() if named else self._set_directory

    @cached_property
    def _options(self) -> dict[str, str]:
        options = commands.project_options(self.resolved.plugin)
        expanded = expand(options, self.variables, lambda _: None)
        return {flag: value for flag, value in expanded.items() if value}

    @cached_property
    def _set_directory(self) -> Path:
        named = self.variables.get("DBT_PROJECT_DIR") or self.resolved.settings.get("project_dir")
        default = "transform" if self._has_invoker else ""
        return (self.runner.workspace.cwd / (named or default)).resolve()

    @cached_property
    def _start_directory(self) -> Path:
        """Where dbt runs, which its relative paths start from."""
        if self._has_invoker or self.resolved.plugin.type is PluginType.TRANSFORMERS:
            return self._set_directory
        return self.runner.workspace.cwd

    @property
    def _has_invoker(self) -> bool:
        return commands.uses_invoker(self.resolved.plugin, None)

    def fingerprint(self) -> str:
        named = self._options.get("--profiles-dir") or self.variables.get("DBT_PROFILES_DIR")
        profiles = self._start_directory / named if named else self.project_directory
        if not named and not (profiles / "profiles.yml").exists():
            profiles = Path(self.variables.get("HOME", "")) / ".dbt"
        files = inputs.manifest_fingerprint(self.project_directory, profiles, self.variables)
        # Another version of dbt writes another manifest.
        environment = environment_of(self.runner.workspace, self.resolved.plugin)
        packages = (
            environment.venv.glob("lib/*/site-packages/dbt*.dist-info") if environment else ()
        )
        words = [files, *self.project_arguments, *sorted(path.stem for path in packages)]
        return hashlib.sha256(os.fsencode(" ".join(words))).hexdigest()

    def preamble(self) -> list[str]:
        """The commands that `elt` runs before `run`, of those that the plugin has."""
        if self._has_invoker:  # It has a preamble of its own.
            return []
        return [name for name in ("clean", "deps") if name in self.resolved.plugin.commands]

    def command(self, arguments: Sequence[str], name: str | None) -> Command:
        """The command as Meltano would start it, but for `dbt_invoker`'s needless preamble."""
        command = launch_command(self.runner, self.resolved, arguments, command=name)
        if commands.uses_invoker(self.resolved.plugin, name) and self._user_skips() is None:
            if commands.needs_packages(command.argv[1:]):
                self.install_packages()
            return replace(command, env={**command.env, _SKIP_PRE_INVOKE: "true"})
        return command

    def run(self, arguments: Sequence[str], name: str | None) -> None:
        command = self.command(arguments, name)
        with holding(self.runner, self.files()):
            self.runner.chain([command]).run()
        self._note_packages(command)

    def run_reporting(
        self, arguments: Sequence[str], name: str | None, parse_cache: Path | None = None
    ) -> None:
        """Run with a JSON log, and emit an event for each node that ends."""
        command = self._direct(arguments, name)
        if commands.needs_packages(command.argv[1:]):
            self._before_reporting()
        variables = {**command.env, "DBT_LOG_FORMAT": "json"}
        target = None
        if commands.builds(command.argv[1:]):
            # Two steps at once must not write each other's compiled SQL and results.
            target = self._private_target(parse_cache)
            variables["DBT_TARGET_PATH"] = str(target)
        reader = LogReader(self.runner.masker.mask, lambda e: self.runner.emit(DbtNodeEnded(e)))
        chain = self.runner.chain([replace(command, env=variables)])
        chain.output = lambda block: chain.stages[0].log(reader.read(block))
        try:
            with holding(self.runner, self.files()), self._finishing(reader, target):
                chain.run()
        except PluginFailedError as error:
            if faults := reader.faults():  # They say more than dbt's last lines do.
                message = f"'{command.name}' failed in these nodes.\n{faults}"
                raise PluginFailedError(message, exit_code=error.exit_code) from None
            raise
        self._note_packages(command)

    def _private_target(self, parse_cache: Path | None) -> Path:
        target = self.runner.guard.private_directory()
        if parse_cache:
            with suppress(OSError):
                shutil.copyfile(parse_cache, target / PARSE_CACHE)
        return target

    @contextmanager
    def _finishing(self, reader: LogReader, target: Path | None) -> Iterator[None]:
        try:
            yield
        finally:
            reader.finish(target and target / _RUN_RESULTS)
            if target:
                self._publish(target)

    def _publish(self, target: Path) -> None:
        """Leave the results where `dbt retry`, or the next task of a job, looks for them."""
        usual = inputs.target_directory(self.project_directory, self.variables)
        with suppress(OSError, MeltanoDagsterError):
            for name in (_RUN_RESULTS, "manifest.json"):
                write_atomically(usual / name, (target / name).read_bytes())

    def parse(self, parse_cache: Path) -> Path:
        """Return a private folder that holds the manifest and dbt's cache for the next parse."""
        target = self._private_target(parse_cache)
        # Before 1.5, `dbt parse` writes no manifest, and `dbt ls` does.
        for arguments in (["parse"], ["--quiet", "ls"]):
            command = self._direct([*arguments, *self.project_arguments], None)
            variables = {**command.env, "DBT_TARGET_PATH": str(target), "DBT_USE_COLORS": "false"}
            self.runner.chain([replace(command, env=variables)]).run()
            if (target / "manifest.json").exists():
                return target
        raise ConfigurationError(
            f"The {self.resolved.plugin} wrote no manifest.",
            "Use dbt 1.2 or later, and no `target-path` that overrides DBT_TARGET_PATH.",
        )

    def install_packages(self) -> None:
        """Run `dbt deps`, but only if the packages have changed or are missing."""
        # Who sets `skip_pre_invoke` looks after them, once there are any.
        if self._has_packages() or (self._user_skips() and self._installed_packages()):
            return
        with holding(self.runner, [self._packages_directory]):
            if not self._has_packages():
                command = self._direct(["deps", *self.project_arguments], None)
                self.runner.chain([command]).run()
                self._note_packages(command)

    @property
    def _packages_directory(self) -> Path:
        return inputs.packages_directory(self.project_directory, self.variables)

    def _note_packages(self, command: Command) -> None:
        if commands.installs_packages(command.argv[1:]) and (packages := self._packages()):
            with suppress(MeltanoDagsterError):
                write_atomically(self._packages_directory / _PACKAGES_MARKER, packages)

    def _has_packages(self) -> bool:
        if (wanted := self._packages()) is None:
            return True
        try:
            return (self._packages_directory / _PACKAGES_MARKER).read_text() == wanted
        except OSError:
            return False

    def _packages(self) -> str | None:
        """What is declared and what is there."""
        declared = inputs.packages_fingerprint(self.project_directory, self.variables)
        return declared and "\n".join([declared, *self._installed_packages(), ""])

    def _installed_packages(self) -> list[str]:
        """A local package is a link, which in a copy of the project still leads to the original."""
        paths = sorted(path for path in self._packages_directory.glob("*") if path.is_dir())
        return [os.path.relpath(path.resolve(), self.project_directory) for path in paths]

    def _before_reporting(self) -> None:
        skips = self._user_skips()
        if skips is None:
            self.install_packages()
        elif not skips:
            for subcommand in ("clean", "deps"):
                self.runner.chain([self._direct([subcommand, *self.project_arguments], None)]).run()

    def _user_skips(self) -> bool | None:
        """What the user set `skip_pre_invoke` to, if anything."""
        if not self._has_invoker:
            return None
        settings = self.resolved.settings
        setting = settings.definition("skip_pre_invoke")
        if setting and not (value := settings.resolve(setting)).is_default:
            return str(value.value).lower() == "true"
        given = self.resolved.variables.get(_SKIP_PRE_INVOKE)
        return None if given is None else given.lower() == "true"

    def _direct(self, arguments: Sequence[str], name: str | None) -> Command:
        """dbt itself: `dbt_invoker` moves its log to stderr, and dies of a line over 64 KiB."""
        plugin = self.resolved.plugin
        command = launch_command(self.runner, self.resolved, arguments, command=name)
        if not commands.uses_invoker(plugin, name):
            return command
        variables = {**command.env, "DBT_PROJECT_DIR": str(self._set_directory)}
        # The invoker, too, takes dbt from PATH and runs it in the project's folder.
        return Command(plugin.name, ["dbt", *command.argv[1:]], variables, self._set_directory)

    def files(self) -> list[Path]:
        return files_written(self.runner.workspace, self.resolved, self.project_directory)
