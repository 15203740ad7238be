"""The command line, as it prints to a terminal."""

import os
import pty
import subprocess
from contextlib import suppress

import click

from tests.support.environment import CLI


def in_terminal(project, *arguments, columns=80):
    """The lines of a command's standard output, without their colours."""
    ours, theirs = pty.openpty()
    env = {**os.environ, "COLUMNS": str(columns)}
    with subprocess.Popen([CLI, *arguments], cwd=project.root, env=env, stdout=theirs) as process:
        os.close(theirs)
        output = b""
        with suppress(OSError):  # Linux has no other way to say that the other end has closed.
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    assert process.returncode == 0
    return click.unstyle(output.decode()).splitlines()
