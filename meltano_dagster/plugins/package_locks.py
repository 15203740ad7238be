"""A package lock: the exact packages of a plugin, in a file that installs then follow.

It is a requirements file, `plugins/<type>/<name>.packages.txt`, whose first comments say what it
was resolved from. Meltano ignores it.
"""

from __future__ import annotations

import json
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from meltano_dagster.errors import ConfigurationError, InstallError, Location
from meltano_dagster.files import read_text, write_atomically
from meltano_dagster.plugins import installer
from meltano_dagster.plugins.environments import PluginEnvironment, installed_requirements
from meltano_dagster.plugins.requirements import (
    PipUrl,
    at_revision,
    logical_lines,
    repository_of,
    revision_of,
    without_hashes,
)

FORMAT = 1
ANY_PLATFORM = "any"
_THIS_PLATFORM = f"{sys.platform}-{platform.machine()}"
_HEADING = "# The plugin's exact packages, as `meltano-dagster lock --packages` wrote them."
_FROM_AN_INDEX = re.compile(r"([\w.-]+)==([^\s;]+)")


class Origin(Struct, frozen=True):
    """What packages were resolved from and for. `python` is the oldest that they suit."""

    requested: list[str]
    files: str
    python: list[int]
    platform: str


class PackageLock(Struct, frozen=True):
    """The content of a package lock. Each pin is one requirement, with its hashes."""

    origin: Origin
    pins: list[str]

    @classmethod
    def read(cls, path: Path) -> PackageLock:
        text = read_text(path)
        fields = dict(re.findall(r"^# (\w+): (.*)", text, re.MULTILINE))
        try:
            values = {name: json.loads(fields[name]) for name in ("format", *Origin.__match_args__)}
            if values.pop("format") == FORMAT:
                return cls(msgspec.convert(values, Origin), logical_lines(text))
        except (KeyError, ValueError, msgspec.ValidationError):
            pass
        raise ConfigurationError(
            "This package lock is damaged, or a later release of meltano-dagster wrote it.",
            "Upgrade, restore the file, or write it anew with "
            "`meltano-dagster lock --packages --update`.",
            Location(path),
            code="package-lock",
        )

    def write(self, path: Path) -> None:
        fields = {"format": FORMAT, **asdict(self.origin)}
        header = [_HEADING, *(f"# {name}: {json.dumps(value)}" for name, value in fields.items())]
        pins = [pin.replace(" --hash=", " \\\n    --hash=") for pin in self.pins]
        write_atomically(path, "".join(f"{line}\n" for line in [*header, *pins]))

    def was_made_for(self, pip_url: PipUrl) -> bool:
        """Whether the `pip_url` and the files that it names are as they were."""
        asked = sorted(pip_url.requested()), pip_url.files_digest()
        return asked == (sorted(self.origin.requested), self.origin.files)

    def suits(self, python: list[int]) -> bool:
        if self.origin.platform == ANY_PLATFORM:
            return python >= self.origin.python
        return (python, _THIS_PLATFORM) == (self.origin.python, self.origin.platform)

    def changes_from(self, old: PackageLock) -> list[str]:
        """A line for each package that differs."""
        before, after = _by_package(old.pins), _by_package(self.pins)
        changes = []
        for name in sorted({*before, *after}):
            was, now = (_versions(pins[name]) for pins in (before, after))
            if not was:
                changes.append(f"{name} {now}: added")
            elif not now:
                changes.append(f"{name} {was}: removed")
            elif was != now:
                changes.append(f"{name} {was} -> {now}")
            elif before[name] != after[name]:
                changes.append(f"{name} {now}: other files or platforms")
        return changes


class PackageResolver:
    """The resolver of one plugin's exact packages, which also says how to install those.

    `scratch` is a private folder, since the files that the installer reads hold credentials.
    """

    def __init__(
        self,
        environment: PluginEnvironment,
        pip_url: PipUrl,
        run: installer.RunCommand,
        scratch: Path,
    ) -> None:
        self._environment = environment
        self._pip_url = pip_url
        self._run = run
        self._scratch = scratch
        self._uses_pip = environment.uses_pip()

    def resolve(self, old: PackageLock | None, *, keep: bool = True) -> PackageLock:
        """Pin the packages. With `keep`, versions stay as `old` has them, or else as installed."""
        environment, pip_url = self._environment, self._pip_url
        if not pip_url.requirements:
            raise environment.empty_pip_url()
        venv = self._scratch / "venv"
        environment.create_empty(self._run, venv)
        python, requested = installer.python_version(venv), pip_url.requested()
        kept, unchanged = [], requested
        if keep and old:
            if old.was_made_for(pip_url) and old.suits(python):
                return old
            kept, unchanged = old.pins, old.origin.requested
            if sorted(unchanged) == sorted(requested) and not self._uses_pip:
                python = min(python, old.origin.python)
        elif keep and environment.is_current():
            kept = installed_requirements(environment.venv)

        wanted = self._write("requirements.in", list(self._at_kept_commits(kept, unchanged)))
        preferred = [pin for pin in kept if _FROM_AN_INDEX.match(pin)]
        if self._uses_pip:
            pins, target = self._with_pip(venv, wanted, preferred), _THIS_PLATFORM
        else:
            pins, target = self._with_uv(venv, wanted, preferred, python)
        origin = Origin(requested, pip_url.files_digest(), python, target)
        return PackageLock(origin, [pip_url.portable(pin) for pin in pins])

    def install_arguments(self, lock: PackageLock, *, force: bool) -> list[str]:
        """The arguments with which uv or pip installs these packages and no others."""
        pins = [self._pip_url.restored(pin) for pin in lock.pins]
        if (self._uses_pip or force) and not all(" --hash=" in pin for pin in pins):
            pins = [without_hashes(pin) for pin in pins]  # pip checks all or none.
        # Only as an argument is a folder built anew, rather than taken from uv's cache.
        folders = [pin for pin in pins if not re.search(r"==| --hash=|(?<!file)://|git\+", pin)]
        listed = self._write("requirements.txt", [pin for pin in pins if pin not in folders])
        arguments = ["--no-deps", "-r", str(listed)]
        arguments += [word for option in self._pip_url.installing_options for word in option]
        for pin in folders:
            arguments += pin.split(" ", 1) if pin.startswith("-e ") else [pin]
        return arguments

    def _at_kept_commits(self, kept: Sequence[str], unchanged: Sequence[str]) -> Iterator[str]:
        """The requirements with kept commits for branches, since no installer can prefer one."""
        commits = {repository_of(self._pip_url.restored(pin)): revision_of(pin) for pin in kept}
        for line in self._pip_url.requirements:
            commit = commits.get(repository_of(line))
            is_unchanged = self._pip_url.portable(line) in unchanged
            yield at_revision(line, commit) if commit and is_unchanged else line

    def _with_uv(
        self, venv: Path, wanted: Path, preferred: Sequence[str], python: Sequence[int]
    ) -> tuple[list[str], str]:
        output = self._scratch / "resolved.txt"
        write_atomically(output, "\n".join(preferred))  # uv keeps to what it finds there.
        options = self._pip_url.resolving_options
        try:
            installer.resolve(self._run, venv, wanted, output, options, universal_from=python)
            target = ANY_PLATFORM
        except InstallError:  # A private index may lack what only other platforms need.
            installer.resolve(self._run, venv, wanted, output, options, universal_from=None)
            target = _THIS_PLATFORM
        # uv's own settings can make it name the index there.
        lines = logical_lines(read_text(output))
        return [line for line in lines if not re.match("-[^e]", line)], target

    def _with_pip(self, venv: Path, wanted: Path, preferred: Sequence[str]) -> list[str]:
        """Pin the packages by a trial install with pip, which alone may know the index."""
        options = [word for option in self._pip_url.resolving_options for word in option]
        limits = self._write("kept.txt", [without_hashes(pin) for pin in preferred])
        arguments = ["-r", str(wanted), *options]
        try:
            installer.install_with_pip(self._run, venv, [*arguments, "-c", str(limits)])
        except InstallError:
            if not preferred:
                raise
            installer.install_with_pip(self._run, venv, arguments)
        return installed_requirements(venv)

    def _write(self, name: str, requirements: Sequence[str]) -> Path:
        path = self._scratch / name
        write_atomically(path, "\n".join([*self._pip_url.file_options, *requirements, ""]))
        return path


def _by_package(pins: Sequence[str]) -> Mapping[str, list[str]]:
    """Group pins by package. One has several if platforms or Pythons need different ones."""
    grouped: dict[str, list[str]] = defaultdict(list)
    for pin in pins:
        grouped[re.split("==| @ ", without_hashes(pin))[0]].append(pin)
    return grouped


def _versions(pins: Sequence[str]) -> str:
    def version(pin: str) -> str:
        if match := _FROM_AN_INDEX.match(pin):
            return match[2]
        return (revision_of(pin) or "")[:7] or "(by its address)"

    return " and ".join(dict.fromkeys(map(version, pins)))
