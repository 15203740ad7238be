import json
import os
from pathlib import Path

import pytest
import yaml

from tests.support.hub import StandInHub, hub_entry


class Hub(StandInHub):
    """The stand-in Hub, with a shorter way to publish."""

    def add(self, plugin_type, name, variant="acme", **fields):
        self.publish(hub_entry(plugin_type, name, variant, **fields))


@pytest.fixture
def hub(monkeypatch):
    """It has `tap-crm` in two variants and `target-disk`, which need no installing."""
    with Hub() as server:
        tap = {"executable": "bin/tap", "capabilities": ["discover", "catalog", "state"]}
        settings = [{"name": "source", "value": "source.json"}]
        server.add("extractors", "tap-crm", "other", default=False, settings=settings, **tap)
        server.add("extractors", "tap-crm", settings=settings, **tap)
        settings = [{"name": "destination", "value": "out/target-disk"}]
        server.add("loaders", "target-disk", executable="bin/target", settings=settings)
        monkeypatch.setenv("MELTANO_HUB_URL", server.url)
        yield server


@pytest.fixture
def project(project):
    """The shared project, with ways to look at its files."""
    root = project.root

    def entries(plugin_type):
        plugins = yaml.safe_load((root / "meltano.yml").read_text()).get("plugins", {})
        return {entry["name"]: entry for entry in plugins.get(plugin_type, [])}

    def files():
        paths = [Path(folder, name) for folder, _, names in os.walk(root) for name in names]
        return {path: path.read_bytes() for path in paths if ".meltano" not in path.parts}

    project.entries, project.files = entries, files
    project.locks = lambda: {
        path.name: json.loads(path.read_text()) for path in root.glob("plugins/*/*.lock")
    }
    return project
