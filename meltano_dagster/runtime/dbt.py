"""Running dbt: in its own environment, with its plugin's settings."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from meltano_dagster.dbt import commands, inputs, log
from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError
from meltano_dagster.files import write_atomically
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.events import DbtNodeEnded
from meltano_dagster.runtime.file_locks import files_written, holding
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.launching import launch_command, process_variables
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.settings.expansion import expand
from meltano_dagster.settings.resolver import ResolvedPlugin

PARSE_CACHE = "partial_parse.msgpack"
_SKIP_PRE_INVOKE = "DBT_EXT_SKIP_PRE_INVOKE"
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
        return (self._start_directory / self._options.get("--project-dir", "")).resolve()

    @cached_property
    def _options(self) -> dict[str, str]:
        options = commands.project_options(self.resolved.plugin)
        return dict(expand(options, self.variables, lambda _: None))

    @cached_property
    def _start_directory(self) -> Path:
        named = self.variables.get("DBT_PROJECT_DIR") or self.resolved.settings.get("project_dir")
        default = "transform" if commands.uses_invoker(self.resolved.plugin, None) else ""
        return (self.runner.workspace.cwd / (named or default)).resolve()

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

    def run_reporting(
        self, arguments: Sequence[str], name: str | None, parse_cache: Path | None = None
    ) -> None:
        """Run with a JSON log, and emit an event for each node that ends."""
        command = self._direct(arguments, name)
        if commands.needs_packages(command.argv[1:]):
            self._before_reporting()
        variables = {**command.env, "DBT_LOG_FORMAT": "json"}
        if commands.builds(command.argv[1:]):
            # Two steps at once must not write each other's compiled SQL and results.
            target = self.runner.guard.private_directory()
            variables["DBT_TARGET_PATH"] = str(target)
            if parse_cache:
                with suppress(OSError):
                    shutil.copyfile(parse_cache, target / PARSE_CACHE)
        reader = _LogReader(self.runner)
        chain = self.runner.chain([replace(command, env=variables)])
        chain.output = lambda block: chain.stages[0].log(reader.read(block))
        try:
            with holding(self.runner, self.files()):
                chain.run()
        finally:
            reader.finish()

    def parse(self, parse_cache: Path) -> Path:
        """Return a private folder that holds the manifest and dbt's cache for the next parse."""
        target = self.runner.guard.private_directory()
        with suppress(OSError):
            shutil.copyfile(parse_cache, target / PARSE_CACHE)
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
        directory = inputs.packages_directory(self.project_directory, self.variables)
        if self._has_packages(directory):
            return
        with holding(self.runner, [directory]):
            if not self._has_packages(directory):
                self.runner.chain([self._direct(["deps", *self.project_arguments], None)]).run()
                with suppress(MeltanoDagsterError):
                    write_atomically(directory / _PACKAGES_MARKER, self._packages() or "")

    def _has_packages(self, directory: Path) -> bool:
        if (wanted := self._packages()) is None:
            return True
        try:
            return (directory / _PACKAGES_MARKER).read_text() == wanted
        except OSError:
            return False

    def _packages(self) -> str | None:
        """What is declared and what is there. A local package is a link, which may dangle."""
        declared = inputs.packages_fingerprint(self.project_directory, self.variables)
        directory = inputs.packages_directory(self.project_directory, self.variables)
        present = sorted(path.name for path in directory.glob("*") if path.is_dir())
        return declared and "\n".join([declared, *present, ""])

    def _before_reporting(self) -> None:
        skips = self._user_skips() if commands.uses_invoker(self.resolved.plugin, None) else None
        if skips is None:
            self.install_packages()
        elif not skips:
            for subcommand in ("clean", "deps"):
                self.runner.chain([self._direct([subcommand], None)]).run()

    def _user_skips(self) -> bool | None:
        """What the user set `skip_pre_invoke` to, if anything."""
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
        variables = {**command.env, "DBT_PROJECT_DIR": str(self._start_directory)}
        # The invoker, too, takes dbt from PATH and runs it in the project's folder.
        return Command(plugin.name, ["dbt", *command.argv[1:]], variables, self._start_directory)

    def files(self) -> list[Path]:
        return files_written(self.runner.workspace, self.resolved, self.project_directory)


class _LogReader:
    """Turns the JSON log into text and events. Names in events are data, and stay unmasked."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._unexplained: dict[str | None, dict[str, Any]] = {}

    def read(self, block: bytes) -> str:
        lines = []
        for line in block.splitlines():
            event = log.parse_event(line)
            text = log.message_of(event) if event else line.decode(errors="replace")
            lines.append(text := self._runner.masker.mask(text))
            if event and log.is_result(event):
                event["info"]["msg"] = text
                if log.went_wrong(event):  # dbt says why only in its summary.
                    self._unexplained[log.node_of(event)] = event
                else:
                    self._runner.emit(DbtNodeEnded(event))
            elif event and log.is_explanation(event) and log.node_of(event) in self._unexplained:
                self._unexplained[log.node_of(event)]["info"]["msg"] += f"\n{text.strip()}"
        return "\n".join([*lines, ""])

    def finish(self) -> None:
        for event in self._unexplained.values():
            self._runner.emit(DbtNodeEnded(event))
