"""Run a throwaway PostgreSQL server for this example, until Ctrl-C removes it."""

from __future__ import annotations

import argparse
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@dataclass(frozen=True)
class Server:
    programs: Path
    home: Path
    port: int
    password: str

    @contextmanager
    def running(self) -> Iterator[None]:
        data, log, password_file = self.home / "data", self.home / "log", self.home / "password"
        password_file.write_text(self.password)
        if owner := server_account():
            for path in (self.home, password_file):
                os.chown(path, owner["user"], owner["group"])
        options = ["--username=shop", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        self.run("initdb", *options, "--no-sync", f"--pwfile={password_file}", str(data))

        settings = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c timezone=UTC"
        try:
            self.run("pg_ctl", "start", "-D", str(data), "-l", str(log), "-o", settings)
        except SystemExit:
            sys.exit(f"PostgreSQL did not start. Try another --port.\n{log.read_text()}")
        try:
            yield
        finally:
            self.run("pg_ctl", "stop", "-D", str(data), "--mode=immediate")

    def seed(self) -> None:
        self.execute("postgres", "create database shop; create database warehouse;")
        self.execute("shop", (HERE / "seed.sql").read_text(encoding="utf-8"))

    def execute(self, database: str, sql: str) -> None:
        address = f"postgresql://shop@127.0.0.1:{self.port}/{database}"
        self.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", address, stdin=sql)

    def run(self, program: str, *arguments: str, stdin: str = "") -> None:
        result = subprocess.run(
            [self.programs / program, *arguments],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            cwd=self.home,
            # None of the user's PG* variables, which may point at a real server.
            env={"PATH": os.defpath, "LC_ALL": "C", "PGPASSWORD": self.password},
            start_new_session=True,  # Ctrl-C is for this script, which stops the server in order.
            **server_account(),
        )
        if result.returncode:
            sys.exit(f"{program} failed:\n{result.stderr}")

    def variables(self) -> str:
        return "".join(
            f"{plugin}_POSTGRES_{setting}={value}\n"
            for plugin in ("TAP", "TARGET", "DBT")
            for setting, value in (("PORT", self.port), ("PASSWORD", self.password))
        )


def server_account() -> dict[str, Any]:
    """Return the arguments that make a process run as `nobody`, as PostgreSQL refuses root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def find_programs() -> Path:
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    debian = [path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not debian:
        sys.exit("PostgreSQL's initdb was not found. Install the server, or add it to PATH.")
    return max(debian, key=lambda folder: float(folder.parent.name))


@contextmanager
def private_file(path: Path, content: str) -> Iterator[None]:
    """Create a file for the time of the block. One that was edited meanwhile is left in place."""
    try:
        path.touch(mode=0o600, exist_ok=False)
    except FileExistsError:
        sys.exit(f"{path} exists. Stop the server that wrote it, or move it out of the way.")
    except OSError as error:
        sys.exit(f"{path} cannot be written: {error.strerror}.")
    path.write_text(content, encoding="utf-8")
    try:
        yield
    finally:
        if path.exists() and path.read_bytes() == content.encode():
            path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=54320, help="on 127.0.0.1 (default: 54320)")
    port = parser.parse_args().port
    programs = find_programs()

    # A signal only leaves a byte in this pipe, so that none cuts the set-up or the clean-up short.
    stopped, on_signal = os.pipe()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os.write(on_signal, b"."))

    with (
        tempfile.TemporaryDirectory(prefix="shop-postgres-") as home,
        tempfile.TemporaryDirectory(prefix="shop-state-") as state,
    ):
        server = Server(programs, Path(home), port, secrets.token_hex(16))
        # Bookmarks that outlived the warehouse would make the next, empty one miss the old rows.
        variables = f"{server.variables()}MELTANO_STATE_BACKEND_URI=file://{state}\n"
        with private_file(HERE / ".env", variables), server.running():
            server.seed()
            print(f"Ready on 127.0.0.1:{port}, with the databases shop and warehouse.")
            print(f"The user is shop, and the password is in {HERE / '.env'}.")
            print("Press Ctrl-C to remove the server and its data.", flush=True)
            os.read(stopped, 1)


if __name__ == "__main__":
    main()
