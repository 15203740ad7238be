"""The tutorial's commands, in their order, print what it shows."""

import re
import subprocess

import pytest

from tests.support.environment import REPOSITORY

pytestmark = pytest.mark.slow

PAGE = (REPOSITORY / "docs/tutorial.md").read_text()
# The steps on the command line, after installing. test_ui.py takes the example through the UI.
STEPS = re.findall(
    r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?",
    PAGE[PAGE.index("## 2.") : PAGE.index("## 5.")],
    re.DOTALL,
)


def test_each_step_prints_what_is_shown(example):
    assert STEPS
    for commands, shown in STEPS:
        printed = ""
        for command in commands.splitlines():
            program, *arguments = command.split()
            if program == "meltano-dagster":
                fails = shown.startswith("Error") or "Deleted at the source" in shown
                result = example.cli(*arguments, ok=not fails)
                printed += result.stdout + result.stderr
            else:
                subprocess.run(command, shell=True, cwd=example.root, check=True)
        for line in shown.splitlines():
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern}$", printed, re.MULTILINE), (line, printed)
    assert "rows-deleted" not in example.cli("status").stdout
