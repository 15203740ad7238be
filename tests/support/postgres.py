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
from functools import partial
from pathlib import Path

from tests.support.database import Login
from tests.support.environment import free_port, missing

USER = "tester"
PASSWORD = "pg-s3cret-word"


class Database(Login):
    @property
    def uri(self):
        return (
            f"postgresql+psycopg2://{self.user}:{self.password}@{self.host}:{self.port}/{self.name}"
        )

    def connect(self):
        import psycopg2

        return psycopg2.connect(
            host=self.host, port=self.port, user=self.user, password=self.password, dbname=self.name
        )

    def query(self, sql, parameters=None):
        """Run and commit `sql`, and return its rows as tuples."""
        with closing(self.connect()) as connection:
            connection.autocommit = True
            cursor = connection.cursor()
            cursor.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else []


class PostgresServer:
    """It keeps a logical log. `settings` are further ones of the server's, or replace these."""

    def __init__(self, **settings):
        quick = {"fsync": "off", "synchronous_commit": "off", "full_page_writes": "off"}
        self._settings = {**quick, "wal_level": "logical", "max_replication_slots": 20, **settings}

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
            command = [programs / "postgres", "-D", "data", "-h", self._admin.host]
            command += ["-p", str(self._admin.port), "--unix_socket_directories="]
            command += [f"--{name}={value}" for name, value in self._settings.items()]
            if _lists_output_plugins(programs):
                command.append("--output_plugin_libraries=wal2json,test_decoding")
            log = stack.enter_context((home / "log").open("wb"))
            self._popen = partial(
                subprocess.Popen, command, cwd=home, stdout=log, stderr=log, **account
            )
            self._log = home / "log"
            stack.callback(self.crash)
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def start(self):
        self._server = self._popen()
        self._wait_until_ready(self._server, self._log)

    def crash(self):
        """Stop it at once, so that its next start recovers from the log."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()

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


def _lists_output_plugins(programs):
    """Whether this release takes only the output plugins that a setting lists."""
    settings = subprocess.check_output([programs / "postgres", "--describe-config"])
    return b"output_plugin_libraries" in settings


def _account(home):
    """PostgreSQL refuses to run as root, so root hands the server and its folder to nobody."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    for path in (home, home / "password"):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
