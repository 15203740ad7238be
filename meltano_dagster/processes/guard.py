"""The runner's side of the guard: processes and private files that end with the run."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError

MARK_VARIABLE = "MELTANO_DAGSTER_RUNS"
_DIRECTORY_PREFIX = "meltano-dagster-run-"


class Command(Confidential, frozen=True):
    """A program to start. `name` labels its output and its errors."""

    name: str
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: Path


class Guard:
    """The owner of processes and files that cannot outlive this `with` block, or this process.

    `holding` is the writing end of a pipe. The guard keeps it open until `let_go`, or else until
    it has killed its processes, so that not even our death shows them the end of their input.
    """

    def __init__(self, holding: int | None = None) -> None:
        self._held = [] if holding is None else [holding]

    def __enter__(self) -> Guard:
        try:
            _remove_abandoned_directories()
            self._directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
        except OSError as error:
            raise _unwritable(error) from None
        self._directory_lock = os.open(self._directory, os.O_RDONLY)
        fcntl.flock(self._directory_lock, fcntl.LOCK_SH)
        self._mark = uuid.uuid4().hex
        script = Path(__file__).with_name("guard_process.py")
        self._process = subprocess.Popen(
            [sys.executable, "-IS", str(script), self._mark, str(self._directory)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=self._held,
            start_new_session=True,  # Out of reach of a signal to our whole group.
        )
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
        self._process.communicate()
        os.close(self._directory_lock)

    def start(
        self,
        command: Command,
        *,
        stdin: int | None,
        stdout: int | None,
        stderr: int | None,
        own_group: bool = True,
    ) -> subprocess.Popen[bytes]:
        """Start a command.

        Only a process without `own_group` can use the terminal, and it gets Ctrl-C itself.
        """
        marks = f"{command.env.get(MARK_VARIABLE, '')} {self._mark}".strip()
        try:
            process = subprocess.Popen(
                command.argv,
                env={**command.env, MARK_VARIABLE: marks},
                cwd=command.cwd,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=own_group,
            )
        except (OSError, ValueError) as error:
            raise _cannot_start(command, error) from None
        if own_group:
            self._tell(f"+{process.pid}")
        return process

    def release(self, leader: subprocess.Popen[bytes], *, keep_descendants: bool) -> None:
        """End a group, and signal it no more: the system may give its number to a stranger."""
        if not (keep_descendants and signal_group(leader, 0)):
            signal_group(leader, signal.SIGKILL)
            leader.wait()
            self._tell(f"-{leader.pid}")

    def let_go(self) -> None:
        while self._held:
            self._tell(f"!{self._held.pop()}")

    def private_directory(self) -> Path:
        try:
            return Path(tempfile.mkdtemp(dir=self._directory))
        except OSError as error:
            raise _unwritable(error) from None

    def _tell(self, line: str) -> None:
        if self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(f"{line}\n".encode())


def signal_group(leader: subprocess.Popen[bytes], number: int) -> bool:
    """Signal a process's group, and tell whether it had any member."""
    try:
        os.killpg(leader.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def write_private(path: Path, text: str) -> str:
    """Write a file that only its owner can read, and return its path as an argument."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise _unwritable(error) from None
    return str(path)


def _remove_abandoned_directories() -> None:
    """Clean up after runs whose guard died with them, as when a container is killed."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                # An empty one may be so new that its run has yet to lock it.
                if os.fstat(descriptor).st_uid == os.getuid() and any(directory.iterdir()):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(directory)
            finally:
                os.close(descriptor)


def _cannot_start(command: Command, error: OSError | ValueError) -> ConfigurationError:
    if isinstance(error, ValueError):
        cause = "a variable or an argument holds a NUL character, or a variable's name holds `=`"
        return ConfigurationError(f"'{command.name}' cannot be started: {cause}.")
    if not command.cwd.is_dir():
        return ConfigurationError(
            f"'{command.name}' cannot be started: there is no folder {command.cwd}.",
            "Create it, or correct the plugin's `project_dir`.",
        )
    return ConfigurationError(
        f"'{command.name}' cannot be started: {command.argv[0]}: {error.strerror}.",
        "Check the plugin's `executable`, and that `meltano-dagster install` has installed it.",
    )


def _unwritable(error: OSError) -> MeltanoDagsterError:
    return MeltanoDagsterError(
        f"The run's private files cannot be written: {error.strerror}.",
        "Free some space in the temporary folder, or name another in TMPDIR.",
    )
