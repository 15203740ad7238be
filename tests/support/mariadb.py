"""A throwaway MariaDB server on loopback, which keeps a binlog of rows."""

import getpass
import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.database import Login
from tests.support.environment import free_port, missing, program
from tests.support.project import wait_until

USER = "tester"
PASSWORD = "maria-s3cret-word"


class Database(Login):
    def query(self, sql):
        """Run and commit `sql`, and return its rows as tuples of text."""
        result = self.client(sql)
        assert result.returncode == 0, result.stderr
        return [tuple(line.split("\t")) for line in result.stdout.splitlines()]

    def client(self, sql):
        command = [program("mariadb"), "--no-defaults", "--batch", "--skip-column-names"]
        command += [f"--host={self.host}", f"--port={self.port}", f"--user={self.user}", self.name]
        env = {**os.environ, "MYSQL_PWD": self.password}
        return subprocess.run(command, input=sql, env=env, text=True, capture_output=True)


class MariaDbServer:
    def __enter__(self):
        daemon = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
        daemon = daemon or missing("MariaDB is not installed")
        self._numbers = itertools.count(1)
        with ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mariadb-")))
            common = ["--no-defaults", f"--datadir={home}/data", f"--user={getpass.getuser()}"]
            common += ["--innodb-log-file-size=4M", "--innodb-flush-log-at-trx-commit=0"]
            install = [program("mariadb-install-db"), *common, "--skip-test-db"]
            subprocess.run(install, check=True, capture_output=True)
            (home / "init.sql").write_text(
                f"GRANT ALL ON *.* TO {USER}@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
            )
            self._admin = Database("127.0.0.1", free_port(), USER, PASSWORD, "mysql")
            server = subprocess.Popen(
                [
                    *(daemon, *common, f"--init-file={home}/init.sql", f"--socket={home}/socket"),
                    *("--bind-address=127.0.0.1", f"--port={self._admin.port}"),
                    *("--skip-name-resolve", "--character-set-server=utf8mb4", "--server-id=1"),
                    *("--log-bin=binlog", "--binlog-format=ROW", "--binlog-row-metadata=FULL"),
                ],
                stdout=stack.enter_context((home / "log").open("wb")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(server.wait)
            stack.callback(server.kill)  # No data is kept.
            wait_until(lambda: server.poll() is not None or self._is_ready(), pause=0.2)
            assert server.poll() is None, (home / "log").read_text()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def create_database(self):
        name = f"test_{next(self._numbers)}"
        self._admin.query(f"CREATE DATABASE {name}")
        return Database(self._admin.host, self._admin.port, USER, PASSWORD, name)

    def _is_ready(self):
        return self._admin.client("SELECT 1").returncode == 0
