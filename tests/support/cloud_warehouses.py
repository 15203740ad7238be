"""Projects whose published loaders for Snowflake and BigQuery load into emulators on loopback."""

import json
import os
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from uuid import uuid4

import pytest

from tests.support.environment import REPOSITORY, SUPPORT, free_port, missing
from tests.support.packages import source_folder
from tests.support.project import wait_until
from tests.support.warehouses import Warehouse

HOST = "127.0.0.1"
# The path is taken out again, since the tests' other helpers have names such as `packages`.
_PTH = (
    f"import sys; sys.path.insert(0, {str(SUPPORT)!r}); import emulated; del sys.path[0]; "
    "import emulated.client\n"
)


@contextmanager
def emulator(name, peer, ports, folder):
    """Run an emulator on this many ports, and give those."""
    python = REPOSITORY / ".peers" / peer / "bin/python"
    if not python.exists():
        missing(f"{peer} is absent: run `make peers`")
    numbers, log = [free_port() for _ in range(ports)], folder / "refused.txt"
    variables = {**os.environ, **_variables(name, numbers, log), "PYTHONPATH": str(SUPPORT)}
    with (folder / "server.txt").open("w") as output:
        command = [python, "-m", f"emulated.{name}_server"]
        server = subprocess.Popen(
            command, cwd=folder, env=variables, stdin=subprocess.PIPE, stdout=output, stderr=output
        )
    try:
        wait_until(lambda: server.poll() is not None or all(map(_is_open, numbers)), pause=0.2)
        assert server.poll() is None, (folder / "server.txt").read_text()
        yield numbers
    finally:
        server.kill()
        server.communicate()
    assert not log.exists()


@pytest.fixture(scope="session")
def fakesnow(tmp_path_factory):
    with emulator("snowflake", "fakesnow", 1, tmp_path_factory.mktemp("fakesnow")) as ports:
        yield ports


@pytest.fixture(scope="session")
def bqemulator(tmp_path_factory):
    with emulator("bigquery", "bqemulator", 2, tmp_path_factory.mktemp("bqemulator")) as ports:
        yield ports


class Emulated(Warehouse):
    """A `Warehouse` whose loader is installed with a `.pth` file that redirects its client."""

    def __init__(self, request, name, pip_url, config, engine, ports):
        super().__init__(request, name, pip_url, config)
        beside_plugins = (self.root / ".meltano/loaders").resolve().parent
        hook = source_folder(beside_plugins / "hook", "emulated-hook", files={"zz.pth": _PTH})
        self.target["pip_url"] += f" {hook}"
        self.target["executable"] = f"target-{engine}"
        self.save().install(name)
        self.target["env"] = self.env = _variables(engine, ports, self.root / "client.txt")
        self._port = ports[0]

    def calls(self, kind, who=None):
        """What the clients have done: each `login`, each `statement`, or what was `refused`."""
        lines = (f"{line}  ".split(" ", 2) for line in self.lines("client.txt"))
        return [text.strip() for by, what, text in lines if what == kind and who in (None, by)]

    def forget_calls(self):
        assert self.calls("refused") == []
        self.write("client.txt", "")

    def _post(self, path, **body):
        url, headers = f"http://{HOST}:{self._port}{path}", {"Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as answer:
            return json.load(answer)


class Snowflake(Emulated):
    """MeltanoLabs' target-snowflake."""

    def __init__(
        self, request, name="target-snowflake", pip_url="meltanolabs-target-snowflake==0.20.4"
    ):
        self.database = f"DB_{uuid4().hex[:8].upper()}"
        config = {
            **dict.fromkeys(["account", "user", "warehouse"], "made-up"),
            "password": "a made-up password",
            "database" if "meltanolabs" in pip_url else "dbname": self.database,
            "default_target_schema": "raw",
        }
        ports = request.getfixturevalue("fakesnow")
        super().__init__(request, name, pip_url, config, "snowflake", ports)

    def sql(self, sql):
        return list(map(tuple, self._post("/sql", database=self.database, query=sql)))


class PipelinewiseSnowflake(Snowflake):
    def __init__(self, request):
        pip_url = "pipelinewise-target-snowflake==2.3.0 numpy<2 setuptools<81"
        super().__init__(request, "target-pipelinewise-snowflake", pip_url)
        self.config["file_format"] = "raw.csv"
        self.sql("CREATE SCHEMA raw")  # fakesnow ignores the LIKE with which the loader asks.


class BigQuery(Emulated):
    """z3z1ma's target-bigquery, which by default keeps each record in one JSON column."""

    def __init__(self, request, **settings):
        config = {"project": f"project-{uuid4().hex[:8]}", "dataset": "raw", **settings}
        pip_url, ports = (
            "z3-target-bigquery==0.7.2 protobuf<6 setuptools<81",
            request.getfixturevalue("bqemulator"),
        )
        super().__init__(request, "target-bigquery", pip_url, config, "bigquery", ports)

    def sql(self, sql):
        """The rows, in which each value is text."""
        path = f"/bigquery/v2/projects/{self.config['project']}/queries"
        answer = self._post(path, query=sql, useLegacySql=False)
        assert not answer.get("errors"), answer
        return [tuple(cell["v"] for cell in row["f"]) for row in answer.get("rows", ())]

    def count(self, table):
        return int(super().count(table))


_KINDS = {
    "snowflake": Snowflake,
    "pipelinewise-snowflake": PipelinewiseSnowflake,
    "bigquery-json": BigQuery,
    "bigquery": lambda request: BigQuery(request, denormalized=True, upsert=True),
}


@pytest.fixture
def cloud(request):
    """The warehouse that the test's `cloud` parameter names."""
    warehouse = _KINDS[request.param](request)
    yield warehouse
    assert warehouse.calls("refused") == []


def _variables(engine, ports, log):
    return {
        "EMULATOR": engine,
        "EMULATOR_PORTS": " ".join(map(str, ports)),
        "EMULATOR_LOG": str(log),
    }


def _is_open(port):
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0
