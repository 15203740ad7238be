"""`meltano-dagster dev`, with its real daemon and web server, on loopback."""

from contextlib import contextmanager, suppress

import httpx

from tests.support.environment import free_port
from tests.support.project import wait_until

LOCATION = {"repositoryLocationName": "meltano", "repositoryName": "__repository__"}
# A new client reads every certificate. No connection is kept, as a server may close an idle one.
_CLIENT = httpx.Client(
    timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
)


class DevServer:
    def __init__(self, process, port):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"

    def query(self, text, **variables):
        body = {"query": text, "variables": variables}
        reply = _CLIENT.post(f"{self.url}/graphql", json=body).json()
        assert "errors" not in reply, reply
        return next(iter(reply["data"].values()))

    def assets(self):
        assert self.process.poll() is None, "it has stopped"
        with suppress(httpx.TransportError):
            nodes = self.query("{ assetNodes { assetKey { path } description } }")
            return {"/".join(node["assetKey"]["path"]): node["description"] for node in nodes}
        return {}

    def runs(self):
        """Newest first."""
        fields = "runId jobName status tags { key value }"
        return self.query(f"{{ runsOrError {{ ... on Runs {{ results {{ {fields} }} }} }} }}")[
            "results"
        ]

    def latest_run(self, *statuses):
        """Wait until the newest run has one of these."""
        return eventually(lambda: next((r for r in self.runs()[:1] if r["status"] in statuses), 0))

    def switch(self, action, kind, name):
        """`start` a schedule or a sensor, or `reset` it."""
        self.query(
            f"mutation($s: {kind.title()}Selector!) "
            f"{{ {action}{kind.title()}({kind}Selector: $s) {{ __typename }} }}",
            s={**LOCATION, f"{kind}Name": name},
        )


def eventually(condition):
    """Asks a server, so not so often that the asking slows it."""
    return wait_until(condition, seconds=240, pause=0.5)


@contextmanager
def dev_server(project, env=None):
    port, env = free_port(), {"SENSOR_TICK_SECONDS": "4", **(env or {})}
    with project.started("dev", "--port", port, env=env) as process:
        server = DevServer(process, port)
        eventually(server.assets)
        yield server
