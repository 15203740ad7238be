"""The published mapper, installed once, and a way to put messages through it."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.examples import Example


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The example project, with its mapper installed."""
    example = Example(tmp_path_factory.mktemp("published") / "example", tmp_path_factory)
    example.install("meltano-map-transformer")
    return example


def with_published_mapper(project, published):
    """Give a project that mapper as `project.mapper`, with no mappings yet."""
    (project.root / ".meltano").mkdir()
    (project.root / ".meltano/mappers").symlink_to(published.root / ".meltano/mappers")
    project.mapper = {**published.document["plugins"]["mappers"][0], "mappings": []}
    project.document["plugins"]["mappers"] = [project.mapper]


@pytest.fixture(scope="session")
def sdk_python(published):
    return published.root / ".meltano/mappers/meltano-map-transformer/venv/bin/python"


@pytest.fixture(scope="session")
def through_mapper(sdk_python):
    """What the published mapper makes of a config and some messages, or None if it fails."""
    command = [sdk_python, Path(__file__).with_name("mapper_server.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:

        def ask(config, messages):
            print(json.dumps([config, messages]), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield ask
