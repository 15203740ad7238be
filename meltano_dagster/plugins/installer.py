"""The commands that create an environment and install a `pip_url` into it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

# Options of `pip install` that uv refuses. Projects from before Meltano 4 were installed by pip.
_PIP_ONLY_OPTIONS = frozenset(
    {
        "-I",
        "--check-build-dependencies",
        "--client-cert",
        "--default-timeout",
        "--exists-action",
        "--global-option",
        "--ignore-installed",
        "--ignore-requires-python",
        "--isolated",
        "--no-clean",
        "--no-input",
        "--no-python-version-warning",
        "--no-warn-conflicts",
        "--no-warn-script-location",
        "--prefer-binary",
        "--progress-bar",
        "--proxy",
        "--require-virtualenv",
        "--retries",
        "--root-user-action",
        "--src",
        "--timeout",
        "--upgrade-strategy",
        "--use-deprecated",
        "--use-feature",
        "--use-pep517",
    }
)
_PIP_ONLY_SCHEMES = ("bzr+", "hg+", "svn+")
_REPOSITORY_SCHEMES = ("git+", *_PIP_ONLY_SCHEMES)


def create_command(venv: Path, python: str) -> list[str]:
    return [_uv(), "venv", "--no-project", f"--python={python}", str(venv)]


def install_commands(venv: Path, pip_args: Sequence[str], *, upgrade: bool) -> list[list[str]]:
    """uv installs, unless the `pip_url` asks for something that only pip does."""
    python = venv / "bin" / "python"
    arguments = _without_editable_repositories(pip_args)
    if upgrade and not {"-U", "--upgrade"}.intersection(arguments):
        arguments.insert(0, "--upgrade")
    uv_install = [_uv(), "pip", "install", f"--python={python}"]
    if any(map(_needs_pip, arguments)):
        return [[*uv_install, "pip"], [str(python), "-m", "pip", "install", *arguments]]
    if not {"--compile", "--compile-bytecode"}.intersection(arguments):
        uv_install.append("--compile-bytecode")
    return [[*uv_install, *arguments]]


def _needs_pip(argument: str) -> bool:
    return argument.partition("=")[0] in _PIP_ONLY_OPTIONS or argument.startswith(_PIP_ONLY_SCHEMES)


def _without_editable_repositories(pip_args: Sequence[str]) -> list[str]:
    """Install `-e git+...` plainly: uv refuses it, and pip's clone would keep the credentials."""
    arguments: list[str] = []
    for argument in pip_args:
        if argument.startswith(_REPOSITORY_SCHEMES) and arguments[-1:] in (["-e"], ["--editable"]):
            arguments.pop()
        arguments.append(argument)
    return arguments


def _uv() -> str:
    from uv import find_uv_bin

    return find_uv_bin()
