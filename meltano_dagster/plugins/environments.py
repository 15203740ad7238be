"""A plugin's virtual environment, in the place and form in which Meltano keeps it.

An environment is built beside its final place and renamed into it once it is whole, so an install
that fails or is killed leaves the previous one as it was.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import InstallError, Location
from meltano_dagster.files import read_text, write_atomically
from meltano_dagster.plugins.installer import (
    RunCommand,
    create_venv,
    install_packages,
    uv_understands,
)
from meltano_dagster.processes.file_lock import take_lock

FINGERPRINT_FILE = ".meltano_plugin_fingerprint"
_LOCK_DIGEST_FILE = ".package_lock_digest"
_ASIDE_PREFIX = ".venv-"


class PluginEnvironment(Confidential, frozen=True):
    """A plugin's virtual environment. `directory` is `.meltano/<type>/<name>`.

    `pip_args` is the expanded and split `pip_url`. Without `python`, the project's
    `.python-version` chooses the interpreter, and without that the running one is used.
    `with_pip` is for a project whose `venv.backend` is `virtualenv`. `package_lock` is where the
    file that pins its packages is, or would be.
    """

    directory: Path
    pip_args: tuple[str, ...]
    python: str | None
    project_root: Path
    with_pip: bool = False
    package_lock: Path | None = None

    @property
    def venv(self) -> Path:
        return self.directory / "venv"

    @property
    def bin(self) -> Path:
        return self.venv / "bin"

    @property
    def is_pinned(self) -> bool:
        return self.package_lock is not None and self.package_lock.exists()

    def uses_pip(self) -> bool:
        return self.with_pip or not uv_understands(self.pip_args)

    def is_current(self, *, even_if_moved: bool = False) -> bool:
        """Whether it was installed whole, in this place, from this `pip_url`, Python and lock."""
        try:
            is_whole = (self.venv / FINGERPRINT_FILE).read_bytes() == self._fingerprint()
            if not (is_whole and (self.bin / "python").exists()):
                return False
            if not even_if_moved and self._former_bin():
                return False
            digest = self.venv / _LOCK_DIGEST_FILE
            return not self.is_pinned or digest.read_bytes() == self._lock_digest(self.venv)
        except (OSError, ValueError):
            return False

    def create_empty(self, run: RunCommand, venv: Path) -> None:
        """Make an environment elsewhere, with this one's Python."""
        create_venv(run, venv, self._chosen_python() or sys.executable)

    def install(
        self,
        run: RunCommand,
        *,
        upgrade: bool = False,
        clean: bool = False,
        force: bool = False,
        pinned: Callable[[], Sequence[str]] | None = None,
        wait: Callable[[], None],
    ) -> None:
        """Make the environment current. `upgrade` and `clean` install even if it is.

        `run` runs a command in the project's root and raises InstallError if it fails. `wait` is
        called between tries while another process installs the same plugin, and may raise to give
        up. `force` ignores the versions of Python that the packages ask for. `pinned` gives the
        installer's arguments in place of `pip_args`, for an install that follows a package lock.
        """
        if not self.pip_args:
            raise self.empty_pip_url()
        with self._locked(wait):
            reusable = not clean and self.is_current()
            if reusable and not upgrade:
                return
            self._remove_leftovers()
            staging = self._new_aside()
            try:
                if reusable and not pinned:
                    shutil.copytree(self.venv, staging, symlinks=True)
                else:
                    self.create_empty(run, staging)
                install_packages(
                    run,
                    staging,
                    pinned() if pinned else self.pip_args,
                    upgrade=(upgrade or clean) and not pinned,
                    force=force,
                    with_pip=self.uses_pip(),
                )
                if pinned:
                    (staging / _LOCK_DIGEST_FILE).write_bytes(self._lock_digest(staging))
                _remove_stale_bytecode(staging)
                self._put_in_place(staging)
            finally:
                self._remove_leftovers()

    def empty_pip_url(self) -> InstallError:
        return InstallError(
            f"The pip_url of '{self.directory.name}' is empty.",
            "Name a package in it, and check that the variables that it uses are set.",
        )

    def adopt_if_moved(self, wait: Callable[[], None]) -> bool:
        """Point an environment that was installed elsewhere at this place. Tell whether it was."""
        if not (self.bin.is_dir() and self._former_bin()):
            return False
        with self._locked(wait):
            if former := self._former_bin():
                self._repoint_editable_packages(former)
                # The first script goes last, since that is the one by which a move is noticed.
                for script in sorted(self.bin.iterdir(), reverse=True):
                    _repoint_script(script, former, self.bin)
        return True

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

    def _lock_digest(self, venv: Path) -> bytes:
        """The digest of the lock and of the installed packages, which others may have changed."""
        names = "\n".join(folder.name for folder in _package_records(venv))
        lock = self.package_lock.read_bytes() if self.package_lock else b""
        return hashlib.sha256(lock + os.fsencode(names)).hexdigest().encode()

    def _former_bin(self) -> Path | None:
        """Where it was, if not here: scripts name their interpreter by its path at the time."""
        for script in sorted(self.bin.iterdir()):
            folder = Path(*_own_interpreter(script)[:1]).parent
            if folder.is_absolute() and folder.parts[-2:] == self.bin.parts[-2:]:
                return folder if folder.resolve() != self.bin.resolve() else None
        return None

    def _repoint_editable_packages(self, former_bin: Path) -> None:
        if not self.bin.is_relative_to(self.project_root):
            return
        depth = len(self.bin.relative_to(self.project_root).parts)
        former = re.escape(os.fsencode(Path(*former_bin.parts[:-depth])))
        root = os.fsencode(self.project_root)
        for pattern in ("*.pth", "__editable__*.py"):
            for path in self.venv.glob(f"lib/*/site-packages/{pattern}"):
                text = path.read_bytes()
                moved = re.sub(rb"(?m)(?<![^\n'\"])%b(?![^\n/'\"])" % former, lambda _: root, text)
                if moved != text:
                    write_atomically(path, moved)

    def _put_in_place(self, staging: Path) -> None:
        name = staging.name.encode()
        for script in (staging / "bin").iterdir():
            is_text = script.name.startswith("activate") or _own_interpreter(script)
            content = script.read_bytes() if is_text else b""
            if name in content:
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


def version_of(venv: Path, executable: str) -> str | None:
    """The version of the installed package that has this program, with its commit if any."""
    from importlib.metadata import PathDistribution  # Slow to import.

    for folder in _package_records(venv):
        with suppress(OSError, ValueError, TypeError):  # It is only ever shown.
            package = PathDistribution(folder)
            if package.entry_points.select(group="console_scripts", name=Path(executable).name):
                commit = _source_of(folder).get("vcs_info", {}).get("commit_id")
                return f"{package.version} ({commit[:7]})" if commit else package.version
    return None


def installed_requirements(venv: Path) -> list[str]:
    """An environment's packages as exact requirements, but for pip itself."""
    requirements = []
    for folder in _package_records(venv):
        name, _, version = folder.stem.partition("-")
        name, source = re.sub(r"[_.]+", "-", name).lower(), _source_of(folder)
        url = source.get("url", "")
        fragment = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        if vcs := source.get("vcs_info"):
            requirements.append(f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{fragment}")
        elif source.get("dir_info", {}).get("editable"):
            requirements.append(f"-e {unquote(urlsplit(url).path)}")
        elif name != "pip":
            requirements.append(f"{name} @ {url}{fragment}" if url else f"{name}=={version}")
    return requirements


def _package_records(venv: Path) -> list[Path]:
    return sorted(venv.glob("lib/*/site-packages/*.dist-info"))


def _source_of(record: Path) -> dict[str, Any]:
    """Where a package came from, if not from an index."""
    path = record / "direct_url.json"
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _repoint_script(script: Path, former_bin: Path, bin_folder: Path) -> None:
    python = Path(*_own_interpreter(script)[:1])
    if python.parent == former_bin:
        lines = script.read_bytes().split(b"\n")
        head = 3 if lines[1].startswith(_SHELL_LAUNCHER.encode()) else 1
        quoted = shlex.quote(str(bin_folder / python.name))
        launcher = f"""#!/bin/sh\n{_SHELL_LAUNCHER}{quoted} "$0" "$@"\n' '''"""
        write_atomically(script, b"\n".join([os.fsencode(launcher), *lines[head:]]))


def _remove_stale_bytecode(venv: Path) -> None:
    """Remove the old bytecode that uv leaves, which passes for new if size and second agree."""
    for cached in venv.glob("lib/*/site-packages/__pycache__/*.pyc"):
        source = cached.parent.with_name(f"{cached.name.partition('.')[0]}.py")
        if source.exists() and source.stat().st_mtime_ns > cached.stat().st_mtime_ns:
            cached.unlink()


def _own_interpreter(script: Path) -> list[str]:
    """The words that start a script, or none for a link, which leads out of the environment."""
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
