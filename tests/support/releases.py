"""Earlier releases, from this repository's history, at work on a test's project."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support import deployment
from tests.support.environment import (
    CLI,
    REPOSITORY,
    customize_plugins,
    missing,
    program,
    python_path,
)

COMMITS = {"0.1.0": "cbfcbb6", "0.2.0": "ede6776"}
ALARMS = (["warning"], ["error"])


@cache
def installed(version, base):
    """A folder with its `source`, and its package installed in `site`, on our own dependencies."""
    root, commit = base / f"release-{version}", COMMITS[version]
    root.mkdir(exist_ok=True)
    archive = [program("git"), "archive", "--prefix=source/", "-o", root / "all.tar", commit]
    if subprocess.run(archive, cwd=REPOSITORY).returncode:
        missing(f"this checkout lacks the commit {commit}")
    subprocess.run(["tar", "-xf", "all.tar"], cwd=root, check=True)
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run(
        [*install, "--python", sys.executable, "--target=site", "./source"], cwd=root, check=True
    )
    return root


def variables_of(release):
    """With these, the installed command runs the release in that folder."""
    return {"PYTHONPATH": python_path(release / "site")}


@dataclass
class Release:
    """One release at work on a project, whose plugins only that project uses."""

    project: Path
    env: dict

    def _start(self, *command):
        env = {**os.environ, **self.env}
        del env["UV_COMPILE_BYTECODE"]  # With it, uv refuses a pip_url's --no-compile-bytecode.
        result = subprocess.run(
            command,
            cwd=self.project,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        customize_plugins(self.project)
        assert result.returncode == 0, result.stderr[-5000:]
        return result

    def cli(self, words):
        return self._start(CLI, *words.split())

    def json(self, words):
        return json.loads(self.cli(words).stdout)

    def quietly(self, words):
        """Run a command that must raise no alarm, and install nothing."""
        result = self.cli(words)
        ours = [line for line in result.stderr.splitlines() if line.split()[1:2] in ALARMS]
        assert ours == [], ours
        assert "Installing" not in result.stderr
        return result

    def dagster(self, *steps):
        script = shutil.copy(deployment.__file__, self.env["DAGSTER_HOME"])
        return json.loads(self._start(sys.executable, script, *steps).stdout)
