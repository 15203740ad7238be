"""Keeps a Python process from any address but the emulator's, which `EMULATOR_PORTS` names.

The emulators and the loaders' environments all run this before they import a client or a server.
"""

import os
import sys
import threading

HOST = "127.0.0.1"
PORTS = [int(port) for port in os.environ.get("EMULATOR_PORTS", "").split()]

_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_REACHES = ("socket.connect", "socket.sendto", "socket.sendmsg")


def note(kind, text):
    """Add a line to the log that the test reads. It says whether the loader or a look did it."""
    who = "look" if any("in_plugin" in word for word in sys.orig_argv) else "loader"
    with open(os.environ["EMULATOR_LOG"], "a") as log:  # noqa: PTH123
        print(who, kind, " ".join(text.split()), file=log)


def _refuse_others(event, arguments):
    if event in _LOOK_UPS:
        address, is_allowed = arguments[0], arguments[0] == HOST
    elif event in _REACHES:
        address = arguments[1]
        is_allowed = address is None or address in [(HOST, port) for port in PORTS]
    else:
        return
    if not is_allowed:
        note("refused", str(address))
        raise PermissionError(f"only the emulator may be reached, and not {address}")


def confine():
    sys.addaudithook(_refuse_others)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["SNOWFLAKE_DISABLE_PLATFORM_DETECTION"] = "true"
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def end_with_the_tests():
    """The tests hold the other end of standard input, which closes even if they are killed."""

    def wait():
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def confine_duckdb():
    """Keep DuckDB from downloading extensions, which it would do where no audit hook sees it."""
    import duckdb

    connect = duckdb.connect
    offline = {"autoinstall_known_extensions": False, "custom_extension_repository": os.devnull}

    def connect_offline(*arguments, config=None, **options):
        return connect(*arguments, config={**(config or {}), **offline}, **options)

    duckdb.connect = connect_offline
