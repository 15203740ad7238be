"""The commands of uv and pip that create an environment, and resolve and install packages."""

from __future__ import annotations

import os
import re
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from meltano_dagster.errors import InstallError
from meltano_dagster.files import read_text

RunCommand = Callable[[Sequence[str]], None]

_REPOSITORY = re.compile(r"(?:[^@/]+@\s*)?(?P<system>git|bzr|hg|svn)\+")
_EDITABLE = re.compile(r"^(?:-e|--editable=)\s*")
_UPGRADE = re.compile(r"--upgrade$|-[qv]*U")
_VERSION = re.compile(r"^version(?:_info)? = (\d+)\.(\d+)", re.MULTILINE)
# Installs run in threads. Before Python 3.12, one can read sysconfig while another fills it.
_FINDING_UV = threading.Lock()


def create_venv(run: RunCommand, venv: Path, python: str) -> None:
    run([_uv(), "venv", "--no-project", f"--python={python}", str(venv)])


def python_version(venv: Path) -> list[int]:
    """The major and minor version of an environment's Python."""
    versions = _VERSION.findall(read_text(venv / "pyvenv.cfg"))
    return [int(number) for number in versions[0]]


def resolve(
    run: RunCommand,
    venv: Path,
    requirements: Path,
    output: Path,
    options: Sequence[Sequence[str]],
    *,
    universal_from: Sequence[int] | None,
) -> None:
    """Have uv pin requirements: for every platform and Python from a version on, or for `venv`."""
    command = [_uv(), "pip", "compile", str(requirements), f"--output-file={output}"]
    command += ["--quiet", "--generate-hashes", "--no-header", "--no-annotate"]
    command += [f"--python={venv / 'bin' / 'python'}"]
    if universal_from:
        command += ["--universal", f"--python-version={'.'.join(map(str, universal_from))}"]
    # Some, such as --force-reinstall, are for installing alone.
    known = [option for option in options if _uv_takes("compile", option)]
    run([*command, *(word for option in known for word in option)])


def install_packages(
    run: RunCommand,
    venv: Path,
    pip_args: Sequence[str],
    *,
    upgrade: bool,
    force: bool,
    with_pip: bool,
) -> None:
    """Install with uv or, as the last resort, with pip. Each reads only its own settings."""
    python = venv / "bin" / "python"
    arguments = _without_editable_repositories(pip_args)
    if upgrade and not any(map(_UPGRADE.match, arguments)):
        arguments.insert(0, "--upgrade")
    if not with_pip:
        try:
            _install_with_uv(run, python, arguments)
            return
        except InstallError:
            if not force:  # uv ignores upper limits on Python by itself, but never lower ones.
                raise
    install_with_pip(run, venv, ["--ignore-requires-python", *arguments] if force else arguments)


def _install_with_uv(run: RunCommand, python: Path, arguments: Sequence[str]) -> None:
    is_asked = {"--compile", "--compile-bytecode"}.intersection(arguments)  # Twice is an error.
    if not (is_asked or os.environ.get("UV_COMPILE_BYTECODE")):
        arguments = ["--compile-bytecode", *arguments]
    run([_uv(), "pip", "install", f"--python={python}", *arguments])


def install_with_pip(run: RunCommand, venv: Path, arguments: Sequence[str]) -> None:
    python = venv / "bin" / "python"
    try:
        _install_with_uv(run, python, ["pip"])
    except InstallError:  # Only pip may know the index. Some Pythons carry a pip, if an older one.
        run([str(python), "-m", "ensurepip"])
    run([str(python), "-m", "pip", "install", *arguments])


def uv_understands(pip_args: Sequence[str]) -> bool:
    arguments = _without_editable_repositories(pip_args)
    if any(found["system"] != "git" for found in map(_REPOSITORY.match, arguments) if found):
        return False
    return _uv_takes("install", arguments)


def _uv_takes(command: str, arguments: Sequence[str]) -> bool:
    """Whether this uv has these options, which it checks before it gives help."""
    trial = [_uv(), "pip", command, *arguments, "--help"]
    return subprocess.run(trial, env={}, capture_output=True).returncode == 0


def _without_editable_repositories(pip_args: Sequence[str]) -> list[str]:
    """Install `-e git+...` plainly: uv refuses it, and pip's clone would keep the credentials."""
    arguments: list[str] = []
    for argument in pip_args:
        plain = _EDITABLE.sub("", argument)
        if _REPOSITORY.match(plain):
            argument = plain
            if arguments[-1:] in (["-e"], ["--editable"]):
                arguments.pop()
        arguments.append(argument)
    return arguments


def _uv() -> str:
    from uv import find_uv_bin

    with _FINDING_UV:
        return find_uv_bin()
