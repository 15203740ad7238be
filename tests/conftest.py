import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.commands import allow_forks
from tests.support.environment import NO_TELEMETRY, python_path
from tests.support.examples import Example
from tests.support.project import Project

pytest_plugins = [
    "tests.support.published_mapper",
    "tests.support.warehouses",
    "tests.support.replicas",
    "tests.support.cloud_warehouses",
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# The developer's own Meltano or Dagster variables would change what the tests see.
for name in [name for name in os.environ if name.startswith(("MELTANO_", "DAGSTER_", "DBT_"))]:
    del os.environ[name]
os.environ.update(NO_TELEMETRY, PYTHONPATH=python_path())

# Many container images set this, and each of some thousands of processes would compile its modules.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A plugin imports few of the modules that it installs, and Python compiles those by itself.
os.environ["UV_COMPILE_BYTECODE"] = "0"
# The Singer SDK warns of its Python's end of life, so what a plugin prints would go by the date.
os.environ["PYTHONWARNINGS"] = "ignore:Python 3.:FutureWarning"

allow_forks(os.environ)

# Under nohup every child would ignore the signal too, whereas a handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# A shell's background job ignores this one, and Dagster would then have SIGTERM ignored too.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""

    def length(item):
        is_slow = item.get_closest_marker("slow") is not None
        limit = item.get_closest_marker("timeout")
        return is_slow, limit.args[0] if limit else 0

    items.sort(key=length, reverse=True)


def pytest_collection_finish():
    gc.freeze()  # Dagster's modules and the tests all stay, so they need no search for garbage.


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def example(tmp_path, tmp_path_factory):
    return Example(tmp_path / "example", tmp_path_factory)


@pytest.fixture(scope="session")
def postgres_server():
    from tests.support.postgres import PostgresServer

    # Autovacuum would visit each of some hundreds of databases every minute.
    with PostgresServer(autovacuum="off") as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """A new, empty database."""
    return postgres_server.create_database()
