"""What the tests need from the machine, and what they do when it is missing."""

import atexit
import os
import shutil
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
SUPPORT = Path(__file__).parent
CLI = str(Path(sys.executable).with_name("meltano-dagster"))
_STARTUP = Path(__file__).with_name("startup") / "sitecustomize.py"
_PORTS = iter(range(20_000, 32_000))

NO_TELEMETRY = {
    "MELTANO_SEND_ANONYMOUS_USAGE_STATS": "false",
    "MELTANO_DISABLE_TRACKING": "true",
    "MELTANO_CLI_DISABLE_VERSION_CHECK": "true",
    "MELTANO_HUB_URL": "http://127.0.0.1:9",
    "MELTANO_SNOWPLOW_COLLECTOR_ENDPOINTS": "[]",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def missing(reason):
    """Skip the test, except in CI, where everything is installed and a skip would hide a gap."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def shared(name):
    """A folder of the public test data that lies beside the checkout."""
    path = REPOSITORY.parent / "shared" / name
    return path if path.exists() else missing(f"../shared/{name} is absent")


def meltano():
    """The real Meltano, which has an environment of its own so that ours never holds it."""
    path = REPOSITORY / ".peers/meltano/bin/meltano"
    return str(path) if path.exists() else missing("Meltano is absent: run `make peers`")


def python_path(*folders):
    """A value for PYTHONPATH with these folders, and last the one that has `sitecustomize`."""
    return os.pathsep.join(map(str, [*folders, _STARTUP.parent]))


def customize_plugins(root):
    """Link `sitecustomize` into a project's installed plugins, which are given no PYTHONPATH."""
    for packages in root.glob(".meltano/*/*/venv/lib/*/site-packages"):
        with suppress(OSError):  # It is there already, or the test has made the folder read-only.
            # Under another name, since Debian's Python has a `sitecustomize` of its own.
            (packages / "quick_start.py").symlink_to(_STARTUP)
            (packages / "quick_start.pth").write_text("import quick_start\n")


def free_port():
    """A port that nothing else takes, however long the test's server needs to start.

    The system hands out none of these by itself. Holding the UDP port of the same number keeps
    other workers from it.
    """
    for port in _PORTS:
        with ExitStack() as stack, socket.socket() as listener, suppress(OSError):
            claim = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", port))
            listener.bind(("127.0.0.1", port))
            atexit.register(stack.pop_all().close)
            return port
    raise RuntimeError("no port is free")
