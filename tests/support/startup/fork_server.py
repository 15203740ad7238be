"""A process that has imported the command line, and forks a copy of itself for each command.

Importing is two thirds of a short command, and the tests run thousands. A copy is a process like
any other: it has its own arguments, folder, variables and output, starts at the entry point, and
exits through the interpreter.

Each line of standard input asks for one command, and is answered with its exit code.
"""

import json
import os
import sys
from contextlib import redirect_stdout, suppress

from meltano_dagster.cli.entry import main


def import_what_a_run_does():
    sys.argv = ["meltano-dagster", "run", "--help"]
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), suppress(SystemExit):  # noqa: PTH123
        main()


def become(argv, cwd, env, stdout, stderr):
    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        opened = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv


if __name__ == "__main__":
    import_what_a_run_does()
    for line in sys.stdin.buffer:
        if not (child := os.fork()):
            become(**json.loads(line))
            sys.exit(main())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
