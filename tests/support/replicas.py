"""Projects that replicate a real database, with its published tap and a published loader."""

import json

import pytest
import yaml

from tests.support.environment import REPOSITORY
from tests.support.mariadb import MariaDbServer
from tests.support.warehouses import KINDS

_LOGIN = ("host", "port", "user", "password")


class Replica:
    """A `Warehouse` whose extractor reads `source`. All else of that is here too, such as `sql`.

    Create tables with `source.query`. Each is read in full, unless `replicate` says otherwise.
    """

    def __init__(self, warehouse, source, name, pip_url, config, capabilities):
        self.warehouse, self.source = warehouse, source
        self.tap = warehouse.tap
        self.tap.clear()
        self.tap.update(
            name=name,
            namespace=name.replace("-", "_"),
            pip_url=pip_url,
            capabilities=["discover", "state", *capabilities],
            settings=[{"name": "password", "sensitive": True}],
            config={**{key: getattr(source, key) for key in _LOGIN}, **config},
            metadata={"*": {"replication-method": "FULL_TABLE"}},
        )
        self.pair = (name, warehouse.name)
        self.mappings = []
        self.state_id = "dev:{}-to-{}".format(*self.pair)

    def __getattr__(self, name):
        return getattr(self.warehouse, name)

    def replicate(self, method, streams="*", key=None):
        rule = {"replication-method": method, **({"replication-key": key} if key else {})}
        self.tap["metadata"][streams] = rule
        return self

    def with_mapping(self, stream_maps):
        """Have each run go through the published mapper, as the example has it."""
        example = yaml.safe_load((REPOSITORY / "example/meltano.yml").read_text())
        [mapper] = self.document["plugins"]["mappers"] = example["plugins"]["mappers"]
        mapper["mappings"] = [{"name": "mask", "config": {"stream_maps": stream_maps}}]
        self.mappings = ["mask"]

    def run(self, *options, ok=True):
        """Return all that it printed."""
        self.save()
        extractor, loader = self.pair
        return self.cli("run", *options, extractor, *self.mappings, loader, ok=ok).stderr

    def verify(self, *arguments, ok=True):
        self.save()
        result = self.cli("verify", *self.pair, *arguments, "--format=json", ok=ok)
        return {each["stream"]: each for each in json.loads(result.stdout)}

    def bookmarks(self):
        return self.state(self.state_id).get("bookmarks", {})


class PostgresReplica(Replica):
    """MeltanoLabs' tap-postgres. The table `users` is the stream `public-users`."""

    def __init__(self, warehouse, source):
        pip_url, config = "meltanolabs-tap-postgres==0.10.0", {"filter_schemas": ["public"]}
        config["database"] = source.name
        super().__init__(warehouse, source, "tap-postgres", pip_url, config, ["catalog"])
        self.slot = f"slot_{source.name}"

    def capture_changes(self, streams="*"):
        """Read the streams from a new replication slot, with the settings that the manual gives."""
        self.create_slot()
        self.tap["config"].update(
            replication_slot_name=self.slot,
            auto_bootstrap_log_based=True,
            log_based_single_connection=True,
            replication_idle_exit_seconds=0,  # It still waits for one quiet second.
        )
        return self.replicate("LOG_BASED", streams, "_sdc_lsn")

    def create_slot(self):
        self.source.query("SELECT pg_create_logical_replication_slot(%s, 'wal2json')", [self.slot])

    def slots(self):
        """The position that each slot of the source has confirmed."""
        return dict(
            self.source.query(
                "SELECT slot_name, (confirmed_flush_lsn - '0/0')::bigint FROM pg_replication_slots "
                "WHERE database = current_database()"
            )
        )

    def drop_slots(self):
        self.source.query(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots "
            "WHERE database = current_database() AND NOT active"
        )


class MySqlReplica(Replica):
    """pipelinewise-tap-mysql. The table `users` is the stream `<source.name>-users`."""

    def __init__(self, warehouse, source):
        config = {"filter_dbs": source.name, "engine": "mariadb"}
        pip_url = "pipelinewise-tap-mysql==1.6.0"
        super().__init__(warehouse, source, "tap-mysql", pip_url, config, ["properties"])


@pytest.fixture
def replica(request, postgres_server):
    """tap-postgres into target-postgres, unless the test's `replica` parameter names another."""
    warehouse = KINDS[getattr(request, "param", "postgres")](request)
    source = postgres_server.create_database()
    # Or a change may not yet be in the part of the log that a slot is read from.
    source.query(f"ALTER DATABASE {source.name} SET synchronous_commit = on")
    replica = PostgresReplica(warehouse, source)
    yield replica
    replica.drop_slots()


@pytest.fixture(scope="session")
def mariadb_server():
    with MariaDbServer() as server:
        yield server


@pytest.fixture
def mysql_replica(request, mariadb_server):
    """tap-mysql into PipelineWise's target-postgres, unless the test's parameter names another."""
    warehouse = KINDS[getattr(request, "param", "pipelinewise")](request)
    return MySqlReplica(warehouse, mariadb_server.create_database())
