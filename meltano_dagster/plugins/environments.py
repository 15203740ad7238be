"""A plugin's virtual environment, in the place and form in which Meltano keeps it.

An environment is built beside its final place and renamed into it once it is whole, so an install
that fails or is killed leaves the previous one as it was.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from meltano_dagster.errors import InstallError, Location
from meltano_dagster.files import read_text
from meltano_dagster.plugins.installer import RunCommand, create_venv, install_packages
from meltano_dagster.processes.file_lock import take_lock

FINGERPRINT_FILE = ".meltano_plugin_fingerprint"
_ASIDE_PREFIX = ".venv-"


@dataclass(frozen=True, repr=False)  # A repr would show the credentials in `pip_args`.
class PluginEnvironment:
    """The environment in `directory`, which is `.meltano/<type>/<name>`.

    `pip_args` is the expanded and split `pip_url`. Without `python`, the project's
    `.python-version` chooses the interpreter, and without that the running one is used.
    `with_pip` is for a project whose `venv.backend` is `virtualenv`.
    """

    directory: Path
    pip_args: tuple[str, ...]
    python: str | None
    project_root: Path
    with_pip: bool = False

    @property
    def venv(self) -> Path:
        return self.directory / "venv"

    @property
    def bin(self) -> Path:
        return self.venv / "bin"

    def is_current(self) -> bool:
        """Whether it was installed whole, in this place, from the same `pip_url` and Python."""
        try:
            return (
                (self.venv / FINGERPRINT_FILE).read_bytes() == self._fingerprint()
                and (self.bin / "python").exists()
                and not self._was_moved()
            )
        except (OSError, ValueError):
            return False

    def install(
        self,
        run: RunCommand,
        *,
        upgrade: bool = False,
        clean: bool = False,
        force: bool = False,
        wait: Callable[[], None],
    ) -> None:
        """Make the environment current. `upgrade` and `clean` install even if it is.

        `run` runs a command in the project's root and raises InstallError if it fails. `wait` is
        called between tries while another process installs the same plugin, and may raise to give
        up. `force` ignores the versions of Python that the packages ask for.
        """
        if not self.pip_args:
            raise InstallError(
                f"The pip_url of '{self.directory.name}' is empty.",
                "Name a package in it, and check that the variables that it uses are set.",
            )
        with self._locked(wait):
            reusable = not clean and self.is_current()
            if reusable and not upgrade:
                return
            self._remove_leftovers()
            staging = self._new_aside()
            try:
                if reusable:
                    shutil.copytree(self.venv, staging, symlinks=True)
                else:
                    create_venv(run, staging, self._chosen_python() or sys.executable)
                install_packages(
                    run,
                    staging,
                    self.pip_args,
                    upgrade=upgrade or clean,
                    force=force,
                    with_pip=self.with_pip,
                )
                _remove_stale_bytecode(staging)
                self._put_in_place(staging)
            finally:
                self._remove_leftovers()

    def remove(self) -> None:
        """Delete the plugin's directory, once any install of it has ended."""
        if not self.directory.exists():
            return
        with self._locked(lambda: time.sleep(0.05)):
            # First, so that what an interruption leaves is not taken for an environment.
            (self.venv / FINGERPRINT_FILE).unlink(missing_ok=True)
            if self.directory.exists():
                shutil.rmtree(self.directory)

    def _chosen_python(self) -> str | None:
        pin = self.project_root / ".python-version"
        if self.python or not pin.is_file():
            return self.python
        lines = (line.strip() for line in read_text(pin).splitlines())
        return next((line for line in lines if not line.startswith("#")), None) or None

    def _fingerprint(self) -> bytes:
        """The digest by which Meltano also decides whether to reuse an environment."""
        words = sorted(set(self.pip_args))
        if python := self._chosen_python():
            words.append(f"python:{python}")
        return hashlib.sha256(os.fsencode(" ".join(words))).hexdigest().encode()

    def _was_moved(self) -> bool:
        """Scripts name their interpreter by the path at which they were installed."""
        for script in self.bin.iterdir():
            folder = Path(*_own_interpreter(script)[:1]).parent
            if folder.is_absolute() and folder.parts[-2:] == self.bin.parts[-2:]:
                return folder.resolve() != self.bin.resolve()
        return False

    def _put_in_place(self, staging: Path) -> None:
        name = staging.name.encode()
        for script in (staging / "bin").iterdir():
            is_text = script.name.startswith("activate") or _own_interpreter(script)
            if is_text and name in (content := script.read_bytes()):
                script.write_bytes(content.replace(name, self.venv.name.encode()))
        (staging / FINGERPRINT_FILE).write_bytes(self._fingerprint())
        if os.path.lexists(self.venv):
            self.venv.rename(self._new_aside())
        staging.rename(self.venv)

    def _new_aside(self) -> Path:
        # Unique, because the installer of a killed process may still be writing to its own.
        return self.directory.resolve() / f"{_ASIDE_PREFIX}{uuid.uuid4().hex[:12]}"

    def _remove_leftovers(self) -> None:
        for leftover in self.directory.glob(f"{_ASIDE_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    @contextmanager
    def _locked(self, wait: Callable[[], None]) -> Iterator[None]:
        try:
            # Beside the directory, so that it outlives `remove`.
            with take_lock(self.directory.with_name(f".{self.directory.name}.lock"), wait):
                yield
        except OSError as error:
            raise InstallError(
                f"The plugin's environment cannot be written: {error.strerror or error}.",
                "Check the folder's permissions and the free space on its disk.",
                Location(self.directory),
            ) from None


def _remove_stale_bytecode(venv: Path) -> None:
    """uv leaves that of a top-level module, which passes for a new one of its size and second."""
    for cached in venv.glob("lib/*/site-packages/__pycache__/*.pyc"):
        source = cached.parent.with_name(f"{cached.name.partition('.')[0]}.py")
        if source.exists() and source.stat().st_mtime_ns > cached.stat().st_mtime_ns:
            cached.unlink()


def _own_interpreter(script: Path) -> list[str]:
    """A link, such as `python`, leads out of the environment."""
    return [] if script.is_symlink() else interpreter_of(script)


_HEAD_BYTES = 8192
# Where a path is too long for `#!` or has spaces, pip and uv start Python from the second line.
_SHELL_LAUNCHER = "'''exec' "


def interpreter_of(script: Path) -> list[str]:
    """The words that start a script, or none if the file is not one."""
    if not script.is_file():
        return []
    with script.open("rb") as file:
        head = os.fsdecode(file.read(_HEAD_BYTES)) if file.read(2) == b"#!" else ""
    first, _, rest = head.partition("\n")
    if rest.startswith(_SHELL_LAUNCHER):
        return shlex.split(rest.partition("\n")[0].removeprefix(_SHELL_LAUNCHER))[:1]
    return first.split()
