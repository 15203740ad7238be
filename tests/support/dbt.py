"""Projects with a dbt plugin, on the real dbt or on a stand-in that is given its manifest."""

import json
import shlex
import sys
from pathlib import Path

import dagster as dg
import duckdb

from meltano_dagster import build_meltano_definitions
from tests.support.project import Project

STREAM = ["target-files", "tap-shop"]
PROFILE = """\
shop:
  target: "{{ env_var('DBT_TARGET', 'local') }}"
  outputs:
    local:
      type: duckdb
      path: "{{ env_var('MELTANO_PROJECT_ROOT') }}/warehouse.duckdb"
      schema: "{{ env_var('DBT_TARGET_SCHEMA', 'main') }}"
"""


class DbtProject(Project):
    """The usual project, with `bin/dbt`, which notes its calls, and a dbt project in transform/."""

    def __init__(self, root, real_dbt=None):
        super().__init__(root)
        standin = [sys.executable, "-IS", str(Path(__file__).with_name("standin_dbt.py"))]
        program = shlex.join([str(real_dbt)] if real_dbt else standin)
        self.write("bin/dbt", f'#!/bin/sh\necho "$@" >> "$CALLS"\nexec {program} "$@"\n')
        self.write("transform/dbt_project.yml", "name: shop\nprofile: shop\n")
        self.write("transform/profiles.yml", PROFILE)

    def add_dbt(self, name="dbt-duckdb", folder="transform", kind="transformers", **keys):
        plugin = {
            **self.plugin(name, "dbt"),
            "commands": {command: command for command in ("build", "run", "clean", "deps")},
            "settings": [{"name": "project_dir", "value": f"$MELTANO_PROJECT_ROOT/{folder}"}],
            **keys,
        }
        self.document["plugins"].setdefault(kind, []).append(plugin)
        self.save()
        return plugin

    def add_classic_dbt(self):
        """With the settings and commands that the Hub gives it."""
        plugin = self.add_dbt("dbt")
        plugin["commands"]["run"] = "run --models $DBT_MODELS"
        models = "$MELTANO_TRANSFORM__PACKAGE_NAME $MELTANO_EXTRACTOR_NAMESPACE my_meltano_project"
        plugin["settings"] += [
            {"name": "target", "value": "$MELTANO_LOAD__DIALECT"},
            {"name": "source_schema", "value": "$MELTANO_LOAD__TARGET_SCHEMA"},
            {"name": "target_schema", "value": "analytics"},
            {"name": "models", "value": models},
        ]
        self.target["dialect"] = "local"
        self.save()
        return plugin

    def write_manifest(self, *nodes, folder="transform"):
        """What the stand-in's `parse` gives. The file is one of those that dbt would read."""
        parents = {node["unique_id"]: node["depends_on"]["nodes"] for node in nodes}
        manifest = {"metadata": {"adapter_type": "duckdb"}, "parent_map": parents}
        manifest |= {"nodes": {}, "sources": {}}
        for node in nodes:
            part = "sources" if node["resource_type"] == "source" else "nodes"
            manifest[part][node["unique_id"]] = node
        if not (self.root / folder / "dbt_project.yml").exists():
            self.write(f"{folder}/dbt_project.yml", "name: shop\n")
        self.write(f"{folder}/models/manifest.yml", json.dumps(manifest))

    def define(self, **options):
        self.save().inline("prepare")
        return build_meltano_definitions(self.root, **options)

    def calls(self):
        """dbt's command lines since this was last asked."""
        lines = self.lines("calls.txt")
        self.write("calls.txt", "")
        return lines

    def subcommands(self):
        return [line.split()[0] for line in self.calls()]

    def files_with(self, text):
        files = (path for path in self.root.rglob("*") if path.is_file())
        return {str(p.relative_to(self.root)) for p in files if text.encode() in p.read_bytes()}

    def query(self, sql):
        with duckdb.connect(self.root / "warehouse.duckdb") as connection:
            return connection.execute(sql).fetchall()


def job_of(root, *keys):
    """A job of some assets, as a code location that is loaded again would give it."""
    job = dg.define_asset_job("some", list(keys), executor_def=dg.in_process_executor)
    defs = dg.Definitions.merge(build_meltano_definitions(root), dg.Definitions(jobs=[job]))
    return defs.resolve_job_def("some")


def node(kind, name, *parents, package="shop", **keys):
    return {
        "unique_id": f"{kind}.{package}.{name}",
        "resource_type": kind,
        "package_name": package,
        "name": name,
        "fqn": [package, name],
        "original_file_path": f"models/{name}.sql",
        "config": {},
        "depends_on": {"nodes": [parent["unique_id"] for parent in parents]},
        **keys,
    }


def source(name, schema="raw", **keys):
    unique_id = f"source.shop.{schema}.{name}"
    return node("source", name, unique_id=unique_id, source_name=schema, schema=schema, **keys)


def parents(defs, key):
    return {"/".join(each.path) for each in asset(defs, key).parent_keys}


def asset(defs, key):
    graph = defs.resolve_asset_graph()
    return graph.get(
        next(each for each in graph.get_all_asset_keys() if "/".join(each.path) == key)
    )


def checked(result):
    """Each check's evaluation, by `asset:check`."""
    return {
        f"{'/'.join(check.asset_key.path)}:{check.check_name}": check
        for check in result.get_asset_check_evaluations()
    }
