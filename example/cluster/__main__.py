"""Run a Meltano project on Dagster and two Celery workers, on loopback, until Ctrl-C."""

from __future__ import annotations

import argparse
import os
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from example.cluster import services
from example.cluster.machines import Machine, new_machine
from example.postgres.server import HERE as SHOP_EXAMPLE
from example.postgres.server import STOP_SIGNALS
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.processes.guard import Guard
from meltano_dagster.project.project import MeltanoProject

HERE = Path(__file__).resolve().parent
WORKERS = ("worker-1", "worker-2")
DAGSTER_YAML = """\
storage:
  postgres:
    postgres_url: {env: DAGSTER_POSTGRES_URL}
run_queue:
  dequeue_interval_seconds: 1
telemetry:
  enabled: false
"""


class Cluster:
    def __init__(self, stack: ExitStack, port: int) -> None:
        self._stack, self._port = stack, port
        self._url = f"http://{services.LOOPBACK}:{port}"
        # A signal only leaves a byte in this pipe, so that none cuts the clean-up short.
        self._stop, on_signal = os.pipe()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: os.write(on_signal, b"."))
        self._home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
        self._machines: list[Machine] = []

    def run(self, project: Path) -> None:
        self._shared = self._start_postgres(seed_shop=project == SHOP_EXAMPLE)
        self._guard = self._stack.enter_context(Guard())
        self._start_redis()
        variables = "".join(f"{name}={value}\n" for name, value in self._shared.items())
        (self._home / "variables").write_text(variables)
        modules = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        self._shared |= {"PYTHONPATH": modules, "TMPDIR": str(self._guard.private_directory())}

        dagster = self._machine("dagster")
        prepared = dagster.copy_project(project)
        self._prepare(dagster, prepared)
        self._start_dagster(dagster)
        workers = [self._start_worker(name, prepared) for name in WORKERS]
        self._wait_until(lambda: all(" ready." in worker.log.read_text() for worker in workers))
        self._wait_until(self._serves)

        print(f"\nReady at {self._url}")
        print(f"Each machine's log and copy of the project are in {self._home}")
        print("The file `variables` there has the addresses and passwords.")
        print("Press Ctrl-C to remove the cluster and its data.", flush=True)
        self._wait_until(lambda: False)

    def _start_postgres(self, *, seed_shop: bool) -> dict[str, str]:
        server = self._stack.enter_context(services.postgres())
        variables = {
            "DAGSTER_POSTGRES_URL": services.create_database(server, "dagster"),
            "MELTANO_DATABASE_URI": services.create_database(server, "meltano"),
            "MELTANO_STATE_BACKEND_URI": "systemdb",
        }
        if seed_shop:
            server.seed()
            variables |= dict(line.split("=") for line in server.variables().splitlines())
        return variables

    def _start_redis(self) -> None:
        machine = self._machine("redis")
        argv, self._shared["CELERY_BROKER_URL"] = services.redis(machine.home)
        self._start(machine, *argv)

    def _prepare(self, machine: Machine, project: Path) -> None:
        program = str(Path(sys.executable).with_name("meltano-dagster"))
        machine.start(program, "--cwd", str(project), "prepare", log=False)
        self._wait_until(lambda: machine.ended() is not None)
        if machine.process.returncode:
            print("What could not be prepared fails when it is launched.", flush=True)

    def _start_dagster(self, machine: Machine) -> None:
        (machine.home / "dagster.yaml").write_text(DAGSTER_YAML)
        machine.variables = {**machine.variables, "DAGSTER_HOME": str(machine.home)}
        # A module's name, since each worker would open a file by the path that it has here.
        location = "{module_name: celery_definitions, location_name: meltano}"
        (machine.home / "workspace.yaml").write_text(f"load_from: [python_module: {location}]\n")
        address = ("--host", services.LOOPBACK, "--port", str(self._port))
        self._start(machine, sys.executable, "-m", "dagster", "dev", *address)

    def _start_worker(self, name: str, prepared: Path) -> Machine:
        machine = self._machine(name)
        machine.copy_prepared_project(prepared)
        self._start(
            machine,
            *(sys.executable, "-m", "celery", "--app=dagster_celery.app", "worker"),
            *(f"--hostname={name}@localhost", "--concurrency=1", "--loglevel=INFO"),
        )
        return machine

    def _machine(self, name: str) -> Machine:
        return new_machine(self._guard, self._home / name, self._shared)

    def _start(self, machine: Machine, *argv: str) -> None:
        machine.start(*argv)
        self._machines.append(machine)
        print(f"Started {machine.name}, as process {machine.process.pid}.", flush=True)

    def _serves(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{self._url}/server_info", trust_env=False).is_success
        return False

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Meanwhile replace a worker that is killed, as a service manager would."""
        while not condition():
            if select.select([self._stop], [], [], 0.2)[0]:
                sys.exit(0)
            for machine in list(self._machines):
                if not (ending := machine.ended()):
                    continue
                if machine.name not in WORKERS or machine.process.returncode > 0:
                    sys.exit(f"{machine.log.read_text()[-4000:]}\n{machine.name} {ending}.")
                print(f"{machine.name} {ending}.")
                self._machines.remove(machine)
                self._start(machine)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m example.cluster", description=__doc__)
    parser.add_argument(
        "project", nargs="?", type=Path, default=SHOP_EXAMPLE, help="default: example/postgres"
    )
    parser.add_argument("--port", type=int, default=3000, help="of Dagster's UI (default: 3000)")
    arguments = parser.parse_args()
    try:
        socket.create_server((services.LOOPBACK, arguments.port)).close()
    except (OSError, OverflowError) as error:
        sys.exit(f"Dagster cannot listen on port {arguments.port}: {error}. Try another --port.")
    try:
        project = MeltanoProject(arguments.project).root.resolve()
        with ExitStack() as stack:
            Cluster(stack, arguments.port).run(project)
    except MeltanoDagsterError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
