"""One cluster for every test here, started and stopped by the command that users run."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from example.postgres.server import find_programs
from tests.cluster.driving import Cluster
from tests.support import standins
from tests.support.dev_server import eventually
from tests.support.environment import REPOSITORY, free_port, missing, program
from tests.support.packages import wheel
from tests.support.processes import is_alive
from tests.support.project import Project


def write_project(folder):
    """Its source, its destination and the files that hold a tap are outside it, as servers are."""
    project, outside = Project(folder / "project"), folder / "outside"
    project.source(dict.fromkeys("abcd", 20))
    outside.mkdir()
    source = (project.root / "source.json").rename(outside / "source.json")
    code = f"import sys; sys.argv.insert(1, 'tap')\n{Path(standins.__file__).read_text()}"
    package = wheel(outside, "tap-packaged", code=code)

    def extractor(name, **keys):
        plugin = {**project.extractor(name), **keys}
        plugin["config"] |= {"source": str(source), "hold": str(outside / name)}
        usual = {"loaders": ["target-files"], "independent_streams": True}
        plugin.setdefault("annotations", {"dagster": usual})
        return plugin

    in_shards = {"loaders": ["target-sharded"], "shards": 2, "independent_streams": True}
    sharded = extractor("tap-sharded", annotations={"dagster": in_shards})
    sharded["config"]["hold_after"] = "a"
    packaged = {"pip_url": str(package), "executable": "tap-packaged"}
    loaders = [project.loader("target-files"), project.loader("target-sharded")]
    for loader in loaders:
        loader["config"]["destination"] = str(outside / loader["name"])
    project.document["plugins"] |= {
        "loaders": loaders,
        "extractors": [
            sharded,
            extractor("tap-east", **packaged),
            extractor("tap-west", **packaged),
            extractor("tap-chained"),
            extractor("tap-stopped"),
        ],
    }
    return project.save(jobs=[{"name": "chain", "tasks": ["tap-chained target-files", "tool:one"]}])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    program("redis-server")
    try:
        find_programs()
    except SystemExit as reason:
        missing(str(reason))
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    project, output = write_project(folder), folder / "output.txt"

    # Not under pytest's folder, which PostgreSQL's account could not enter.
    with tempfile.TemporaryDirectory() as temporary, output.open("w") as file:
        Path(temporary).chmod(0o755)
        process = subprocess.Popen(
            [sys.executable, "-m", "example.cluster", project.root, "--port", str(port)],
            cwd=REPOSITORY,
            env={**os.environ, "TMPDIR": temporary},
            stdout=file,
            stderr=file,
        )
        try:
            eventually(lambda: "Ctrl-C" in output.read_text() or process.poll() is not None)
            assert process.poll() is None, output.read_text()
            home = Path(re.search(r"project are in (.+)", output.read_text())[1])
            yield Cluster(process, port, project, home, output)
            [postmaster] = Path(temporary).glob("*/data/postmaster.pid")
            started = [
                *psutil.Process(process.pid).children(recursive=True),
                psutil.Process(int(postmaster.read_text().split()[0])),
            ]
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()

        assert process.returncode == 0, output.read_text()
        eventually(lambda: not any(map(is_alive, started)))
        assert list(Path(temporary).iterdir()) == []
        assert not (project.root / ".meltano").exists()
