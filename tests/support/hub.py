"""A stand-in for Meltano Hub on loopback, with the paths and replies that Meltano expects."""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from meltano_dagster.plugins.hub import HUB_TYPES
from tests.support.environment import shared

API = "/meltano/api/v1"


class Request(NamedTuple):
    path: str
    headers: dict


def hub_entry(plugin_type, name, variant="acme", *, default=True, **fields):
    """An entry for `StandInHub`, in the form of a line of the Hub's definitions."""
    definition = {"name": name, "namespace": name.replace("-", "_"), "variant": variant, **fields}
    return {"type": plugin_type, "default": default, "definition": definition}


def real_entries():
    with (shared("hub") / "definitions.jsonl").open() as lines:
        return [json.loads(line) for line in lines]


class StandInHub:
    """Serves `entries` at `url`. With `auth`, it answers 401 to any other Authorization header.

    `pages` maps each path to its JSON value or its bytes, and `redirects` to another address. Both
    can be changed at any time. `requests` lists what was asked for.
    """

    def __init__(self, entries=(), *, auth=None):
        self.requests = []
        self.redirects = {}
        self.pages = {f"{API}/plugins/{plugin_type}/index": {} for plugin_type in HUB_TYPES}
        self._auth = auth
        self._troubles = deque()
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        for entry in entries:
            self.publish(entry)

    def publish(self, entry):
        """Add a definition, or replace it."""
        name, variant = entry["definition"]["name"], entry["definition"]["variant"]
        folder = f"{API}/plugins/{entry['type']}"
        self.pages[f"{folder}/{name}--{variant}"] = entry["definition"]
        plugin = self.pages[f"{folder}/index"].setdefault(
            name, {"default_variant": variant, "logo_url": f"/logos/{name}.png", "variants": {}}
        )
        plugin["variants"][variant] = {"ref": f"{self.url}{folder}/{name}--{variant}"}
        if entry["default"]:
            plugin["default_variant"] = variant

    def fail(self, status=503, times=1000):
        """Answer the next requests with `status`."""
        self._troubles.extend([status] * times)

    def stall(self, times=1000):
        """Leave the next requests unanswered."""
        self._troubles.extend([None] * times)

    def recover(self):
        self._troubles.clear()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request):
        """Return the status, or None for no answer, and the page."""
        self.requests.append(request)
        if self._troubles:
            if (status := self._troubles.popleft()) is None:
                self._closing.wait()
            return status, b""
        if self._auth and request.headers.get("Authorization") != self._auth:
            return 401, {"message": "Log in first."}
        if request.path in self.redirects:
            return 302, b""
        return (200, self.pages[request.path]) if request.path in self.pages else (404, b"")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        status, page = hub.answer(Request(self.path, dict(self.headers)))
        if status is None:
            return
        body = page if isinstance(page, bytes) else json.dumps(page).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 302:
            self.send_header("Location", hub.redirects[self.path])
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass
