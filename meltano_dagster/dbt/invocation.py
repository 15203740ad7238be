"""dbt as a process: in its own environment, with its plugin's settings and its packages."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.dbt import commands, fingerprints
from meltano_dagster.dbt.commands import option, with_options
from meltano_dagster.dbt.fingerprints import packages_fingerprint
from meltano_dagster.dbt.log import LogReader
from meltano_dagster.dbt.manifest import without_secrets
from meltano_dagster.dbt.project import DbtPaths, is_writable
from meltano_dagster.dbt.results import (
    FRESHNESS,
    MANIFEST,
    RUN_RESULTS,
    read_results,
)
from meltano_dagster.dbt.secrets import PARSE_CACHE, GivenSecrets, masking_files
from meltano_dagster.dbt.selection import Selections
from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import (
    ConfigurationError,
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
)
from meltano_dagster.files import read_json, write_atomically
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import DbtNodeEnded
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.launching import launch_command, process_variables
from meltano_dagster.runtime.results import BuildResult, Origin, record
from meltano_dagster.settings.expansion import expand
from meltano_dagster.settings.resolver import ResolvedPlugin

_MARKER = ".meltano-dagster-packages"


class DbtPackages(Struct, frozen=True):
    """The packages that a dbt project declares, and whether they are the ones installed."""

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
        """The packages' real folders, since a local one is a link that a copy does not move."""
        folders = sorted(path for path in self.paths.packages.glob("*") if path.is_dir())
        return [os.path.relpath(folder.resolve(), self.paths.project) for folder in folders]

    def _description(self) -> str | None:
        """The marker's text: what is declared and what is installed, if anything is declared."""
        declared = packages_fingerprint(self.paths.project, self.paths.variables)
        return declared and "\n".join([declared, *self.installed(), ""])


_SKIP_PRE_INVOKE = "DBT_EXT_SKIP_PRE_INVOKE"
# Raise it when what `parse` keeps changes, so that the next `prepare` parses again.
_KEPT_FORMAT = "3"
_JSON_LOG = {"log_format": "json", "log_level": "info", "quiet": "false", "write_json": "false"}
_LISTED = re.compile(r'\{"unique_id": (".*")\}')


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
        return commands.as_words(expand(options, self.variables, lambda _: None))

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

    @property
    def _packages(self) -> DbtPackages:
        return DbtPackages(self.paths)

    def fingerprint(self) -> str:
        """A hash of all that decides what `parse` and `list_nodes` give."""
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
        """Run the plugin's command `name`, or dbt itself if that is None, with these arguments."""
        if self.context.reports_assets:
            self._run_reporting(arguments, name)
            return
        command = self.command(arguments, name)
        with self.running(command):
            self.context.chain([command]).run()
        self._mark_packages(command)

    @contextmanager
    def running(self, command: Command) -> Iterator[None]:
        """What surrounds a command outside Dagster: its locks, its masking and its results."""
        nodes: list[DbtNodeEnded] = []
        results = _results_file(command, target := self._target(command))
        with holding(self.context, self._files(command)):
            before = _modified(results)
            try:
                with self._masking_files(command, target):
                    yield
            finally:
                if results and _modified(results) != before:
                    nodes += read_results(results)
                    self._record(command, target, nodes)
        # dbt 1.9.0 exits with 0 when only some of a model's batches fail.
        if partial := [node.unique_id for node in nodes if node.status == "partial success"]:
            raise PluginFailedError(f"'{command.name}' failed in batches of {', '.join(partial)}.")

    def _record(self, command: Command, target: Path, nodes: Sequence[DbtNodeEnded]) -> None:
        """Keep the results for the sensor, unless other tables were built than the assets'."""
        context, plugin = self.context, self.resolved.plugin
        built_in = self._paths_of(command).warehouse(command.argv[1:])
        if not nodes or built_in != self.paths.warehouse(self.project_arguments):
            return
        is_wanted = (
            plugin.annotations.include_metadata and context.workspace.prepared_directory.is_dir()
        )
        if is_wanted and any(node.was_built for node in nodes) and not context.cancellation.reason:
            nodes = list(self._with_metadata(command, target, nodes))
        masked = tuple(node.masked(context.masker.mask) for node in nodes)
        record(context, BuildResult(Origin.of(context), plugin.name, masked))

    def _run_reporting(self, arguments: Sequence[str], name: str | None) -> None:
        """Run a command in Dagster: with a JSON log, and an event for each node that ends."""
        command = self._direct(arguments, name)
        if commands.needs_packages(command.argv[1:]):
            self._run_preamble()
        command = _with_options(command, log_format="json")
        usual = target = self._target(command)
        if _results_file(command, usual):
            # Two steps at once must not write each other's compiled SQL and results.
            target = self._private_target()
            command = _redirected(command, usual, target)
        # A model's metadata is known only once dbt has ended, and its checks come after it.
        held: list[DbtNodeEnded] = []
        wants_metadata = self.resolved.plugin.annotations.include_metadata
        reader = LogReader(held.append if wants_metadata else self.context.emit)
        try:
            with holding(self.context, self._files(command)):
                failure = self._run_with_reader(command, reader, target, usual)
                if any(node.was_built for node in held):
                    held = list(self._with_metadata(command, target, held))
        finally:
            for node in held:
                self.context.emit(node)
        # They say more than dbt's last lines, and dbt 1.9.0 exits with 0 when only batches fail.
        if faults := reader.faults():
            raise PluginFailedError(f"'{command.name}' failed in these nodes.\n{faults}")
        if failure:
            raise failure
        self._mark_packages(command)

    def _run_with_reader(
        self, command: Command, reader: LogReader, target: Path, usual: Path
    ) -> PluginFailedError | None:
        """Run dbt and return its failure. Its results go to `usual`, as `dbt retry` expects."""
        results = _results_file(command, target)
        before = _modified(results)
        try:
            self._execute(command, target, reader.read)
        except PluginFailedError as error:
            return error
        finally:
            reader.finish(results if _modified(results) != before else None)
            if results and results.parent == target:
                with suppress(OSError, MeltanoDagsterError):
                    for name in (results.name, MANIFEST):
                        write_atomically(usual / name, (target / name).read_bytes())
        return None

    def _with_metadata(
        self, command: Command, target: Path, nodes: Sequence[DbtNodeEnded]
    ) -> Iterator[DbtNodeEnded]:
        """The nodes, with the row counts, columns and lineage that could be fetched for them."""
        from meltano_dagster.dbt.columns import MetadataQueries  # Slow to import.

        built = [node.unique_id for node in nodes if node.was_built]
        queries = MetadataQueries(target, built, self.resolved.plugin.annotations.include_metadata)
        options = commands.as_words(commands.project_flags(command.argv[1:]))
        quiet = replace(self, context=self.context.quiet())
        try:
            for template in queries.templates():
                asking = self._direct(["compile", *options, "--inline", template], None)
                asking = _with_options(asking, target_path=target, **_JSON_LOG)
                quiet._execute(asking, target, queries.read)
        except PluginFailedError as error:
            self.context.warn(
                Problem(f"Some models' metadata could not be fetched. {error}", code="dbt-metadata")
            )
        for node in nodes:
            if node.was_built:
                name = node.unique_id
                node = replace(
                    node, row_count=queries.row_count(name), columns=queries.columns(name)
                )
                try:
                    node = replace(node, lineage=queries.lineage(name))
                except ValueError as error:
                    self.context.warn(
                        Problem(f"{name} has no column lineage: {error}", code="dbt-metadata")
                    )
            yield node

    def _execute(
        self,
        command: Command,
        target: Path | None = None,
        read: Callable[[bytes], str] | None = None,
    ) -> None:
        """Run one process of dbt. `read` takes its standard output, and returns what to show."""
        chain = self.context.chain([command])
        if read:
            chain.output = lambda block: chain.links[0].log_data(read(block))
        with self._masking_files(command, target):
            chain.run()

    def _masking_files(self, command: Command, target: Path | None) -> AbstractContextManager[None]:
        logs = self._paths_of(command).logs(command.argv[1:])
        return masking_files(self.context, command, logs, target)

    def _paths_of(self, command: Command) -> DbtPaths:
        return replace(self.paths, project_arguments=command.argv[1:])

    def _target(self, command: Command) -> Path:
        return self._paths_of(command).target(command.argv[1:])

    def _private_target(self) -> Path:
        """A target folder that ends with the run, and starts with the last `prepare`'s cache."""
        target = self.context.guard.private_directory()
        kept = self.context.workspace.dbt_directory(self.resolved.plugin.name) / PARSE_CACHE
        with suppress(OSError):
            if (cached := kept.read_bytes()).startswith(self._cache_header):
                (target / PARSE_CACHE).write_bytes(cached.removeprefix(self._cache_header))
        return target

    @property
    def _cache_header(self) -> bytes:
        """The start of a kept cache, which says where it was made: it has each seed's full path."""
        return b"1\0%s\0" % os.fsencode(self.project_directory)

    def parse(self) -> tuple[dict[str, Any], bytes | None]:
        """Return the manifest, masked, and the next parse cache unless it holds a secret."""
        target = self._scratch
        # Before 1.5, `dbt parse` writes no manifest, and `dbt ls` does.
        for arguments in (["parse"], ["--quiet", "ls"]):
            command = self._direct([*arguments, *self.project_arguments], None)
            command = _with_options(
                command, target_path=target, write_json="true", use_colors="false"
            )
            self._execute(command)
            if (target / MANIFEST).exists():
                break
        else:
            raise ConfigurationError(
                f"The {self.resolved.plugin} wrote no manifest.",
                "Use dbt 1.2 or later, and no `target-path` that overrides DBT_TARGET_PATH.",
            )
        manifest = without_secrets(read_json(target / MANIFEST), self.context.masker.mask)
        secrets = GivenSecrets.of(self.context.masker, command)
        with suppress(FileNotFoundError):
            if not secrets.are_in_cache(cache := (target / PARSE_CACHE).read_bytes()):
                return manifest, self._cache_header + cache
        return manifest, None

    def list_nodes(self, selection: Sequence[str]) -> set[str]:
        """The unique IDs that `dbt ls` gives for these arguments."""
        found: set[str] = set()

        def read(block: bytes) -> str:
            text = block.decode(errors="replace")
            found.update(map(json.loads, _LISTED.findall(text)))
            return _LISTED.sub("", text)

        output = ["--output", "json", "--output-keys", "unique_id"]
        command = self._direct(["ls", *self.project_arguments, *output, *selection], None)
        options = {"log_format": "text", "use_colors": "false", "write_json": "false"}
        self._execute(_with_options(command, target_path=self._scratch, **options), None, read)
        return found

    @cached_property
    def _scratch(self) -> Path:
        """One target for `parse` and `ls`, so that the project is parsed only once."""
        return self._private_target()

    def install_packages(self) -> None:
        """Run `dbt deps`, but only if the packages have changed or are missing."""
        # Who sets `skip_pre_invoke` or makes them read-only looks after them, once there are any.
        is_looked_after = self._skip_pre_invoke() or not is_writable(self.paths.packages)
        if self._packages.are_current() or (is_looked_after and self._packages.installed()):
            return
        with holding(self.context, [self.paths.packages]):
            if not self._packages.are_current():
                command = self._direct(["deps", *self.project_arguments], None)
                self._execute(command)
                self._mark_packages(command)

    def _mark_packages(self, command: Command) -> None:
        if commands.installs_packages(command.argv[1:]):
            self._packages.mark_as_current()

    def _run_preamble(self) -> None:
        """Do what `dbt_invoker` would before a command, since Dagster's steps go round it."""
        skips = self._skip_pre_invoke()
        if skips is None:
            self.install_packages()
        elif not skips:
            for subcommand in ("clean", "deps"):
                self._execute(self._direct([subcommand, *self.project_arguments], None))

    def _skip_pre_invoke(self) -> bool | None:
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
        """The command without `dbt_invoker`, which logs to stderr and dies of a long line."""
        command = self._launch(arguments, name)
        if not commands.uses_invoker(self.resolved.plugin, name):
            return command
        # The invoker, too, takes dbt from PATH and runs it in the project's folder.
        folder = self.paths.configured_project
        direct = replace(command, argv=["dbt", *command.argv[1:]], cwd=folder)
        return _with_options(direct, project_dir=folder)

    def _launch(self, arguments: Sequence[str], name: str | None) -> Command:
        command = launch_command(self.context, self.resolved, arguments, command=name)
        # dbt hides these in its log, but not always in its results.
        secrets = (v for k, v in command.env.items() if k.startswith(fingerprints.SECRET_PREFIX))
        self.context.masker.add(filter(str.strip, secrets))
        return _with_options(command, **self.paths.spare_folders(command.argv[1:]))

    def _files(self, command: Command) -> list[Path]:
        """The DuckDB or SQLite files that a command opens."""
        if not commands.may_connect(command.argv[1:]):
            return []
        return files_written(self.context.workspace, self.resolved, self.project_directory)


def _with_options(command: Command, **options: object) -> Command:
    return replace(command, env=with_options(command.env, **options))


def _results_file(command: Command, target: Path) -> Path | None:
    """Where a command writes how its nodes ended, if it has any."""
    arguments = command.argv[1:]
    if commands.checks_freshness(arguments):
        named = commands.flags(arguments).get("-o") or option("output", arguments, {})
        return command.cwd / named if named else target / FRESHNESS
    return target / RUN_RESULTS if commands.builds(arguments) else None


def _redirected(command: Command, usual: Path, private: Path) -> Command:
    """Have dbt write to a private target, and still find what earlier commands left for it."""
    arguments = command.argv[1:]
    if commands.builds(arguments):
        with suppress(OSError):  # `source_status:fresher` selects by it.
            shutil.copyfile(usual / FRESHNESS, private / FRESHNESS)
    if commands.subcommand(arguments) == "retry" and not option("state", arguments, command.env):
        command = _with_options(command, state=usual)
    if option("target-path", arguments, {}):
        command = replace(command, argv=[*command.argv, "--target-path", str(private)])
    return _with_options(command, target_path=private)


def _modified(path: Path | None) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns if path else None
    return None
