"""Copies of the example projects, which share one installation of their plugins."""

import os
import shutil
from pathlib import Path

import yaml

from tests.support.environment import REPOSITORY
from tests.support.project import Project

_PLUGIN_FOLDERS = ("extractors", "loaders", "mappers", "transformers", "utilities")


class Example(Project):
    """`name` is `example` or `example/postgres`. Plugins install when a test first needs them."""

    def __init__(self, root, tmp_path_factory, name="example"):
        self.root = Path(root)
        leftovers = shutil.ignore_patterns(".meltano", ".env", "*.duckdb", "logs", "__pycache__")
        shutil.copytree(REPOSITORY / name, self.root, ignore=leftovers)
        self.document = yaml.safe_load((self.root / "meltano.yml").read_text())
        base = tmp_path_factory.getbasetemp()
        # Each xdist worker has a folder of its own inside that of the whole run.
        shared = base.parent if base.name.startswith("popen-") else base
        shared = Path(os.environ.get("KEEP_PLUGINS_IN") or shared)
        (self.root / ".meltano").mkdir()
        for folder in _PLUGIN_FOLDERS:
            (shared / "plugins" / folder).mkdir(parents=True, exist_ok=True)
            (self.root / ".meltano" / folder).symlink_to(shared / "plugins" / folder)

    def install(self, plugin):
        """The command `install` would upgrade it, while another worker may be using it."""
        self.cli("invoke", "--only-install", plugin)
