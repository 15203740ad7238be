"""A throwaway PostgreSQL server on loopback."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from tests.support.environment import free_port, missing

USER = "tester"
PASSWORD = "pg-s3cret-word"


@dataclass(frozen=True)
class Database:
    host: str
    port: int
    user: str
    password: str
    name: str

    @property
    def uri(self):
        return (
            f"postgresql+psycopg2://{self.user}:{self.password}@{self.host}:{self.port}/{self.name}"
        )

    def query(self, sql, parameters=None):
        """Run and commit `sql`, and return its rows as tuples."""
        import psycopg2

        connection = psycopg2.connect(
            host=self.host, port=self.port, user=self.user, password=self.password, dbname=self.name
        )
        with closing(connection):
            connection.autocommit = True
            cursor = connection.cursor()
            cursor.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else []


class PostgresServer:
    def __enter__(self):
        programs = _program_directory()
        self._numbers = itertools.count(1)
        with ExitStack() as stack:
            # Not under pytest's folder, which the server's account could not enter.
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
            (home / "password").write_text(PASSWORD)
            account = _account(home)
            subprocess.run(
                [
                    *(programs / "initdb", "--pgdata=data", f"--username={USER}"),
                    *("--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8"),
                    *("--no-locale", "--no-sync"),
                ],
                cwd=home,
                check=True,
                stdout=subprocess.DEVNULL,
                **account,
            )
            self._admin = Database("127.0.0.1", free_port(), USER, PASSWORD, "postgres")
            server = subprocess.Popen(
                [
                    *(programs / "postgres", "-D", "data", "-h", self._admin.host),
                    *("-p", str(self._admin.port), "--unix_socket_directories="),
                    *("--fsync=off", "--synchronous_commit=off", "--full_page_writes=off"),
                ],
                cwd=home,
                stdout=stack.enter_context((home / "log").open("wb")),
                stderr=subprocess.STDOUT,
                **account,
            )
            stack.callback(server.wait)
            stack.callback(server.send_signal, signal.SIGQUIT)  # Stop at once; no data is kept.
            self._wait_until_ready(server, home / "log")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def create_database(self):
        name = f"test_{next(self._numbers)}"
        self._admin.query(f"CREATE DATABASE {name}")
        return Database(self._admin.host, self._admin.port, USER, PASSWORD, name)

    def _wait_until_ready(self, server, log):
        import psycopg2

        deadline = time.monotonic() + 60
        while server.poll() is None and time.monotonic() < deadline:
            try:
                self._admin.query("SELECT 1")
            except psycopg2.OperationalError:
                time.sleep(0.05)
            else:
                return
        raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")


def _program_directory():
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debian, key=lambda path: float(path.parts[-3]), default=None)
    return newest.parent if newest else missing("PostgreSQL is not installed")


def _account(home):
    """PostgreSQL refuses to run as root, so root hands the server and its folder to nobody."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    for path in (home, home / "password"):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
