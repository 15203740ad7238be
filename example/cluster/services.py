"""What the machines of a cluster share: PostgreSQL and Redis, here on loopback and throwaway."""

from __future__ import annotations

import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from example.postgres.server import Server, find_programs

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def postgres() -> Iterator[Server]:
    # A folder of its own, since the server may run under another account.
    with tempfile.TemporaryDirectory(prefix="cluster-postgres-") as home:
        server = Server(find_programs(), Path(home), free_port(), secrets.token_hex(16))
        with server.running():
            yield server


def create_database(server: Server, name: str) -> str:
    server.execute("postgres", f"create database {name};")
    return f"postgresql+psycopg2://shop:{server.password}@{LOOPBACK}:{server.port}/{name}"


def redis(directory: Path) -> tuple[list[str], str]:
    """Return the command that starts it in `directory`, and its URL."""
    program = shutil.which("redis-server") or sys.exit(
        "redis-server was not found. Install it, or add it to PATH."
    )
    port, password = free_port(), secrets.token_hex(16)
    settings = f'bind {LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\n'
    (directory / "redis.conf").write_text(settings)
    return [program, "redis.conf"], f"redis://:{password}@{LOOPBACK}:{port}/0"
