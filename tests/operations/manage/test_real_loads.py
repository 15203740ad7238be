"""The public projects beside the checkout, prepared, checked and loaded twice.

Their files stay as published, but for an `unmatched` line that a run asks for. Each plugin's
environment holds a stand-in, whose source has the streams and columns that the project mentions,
so nothing that they name is installed or reached.
"""

import ast
import json
import os
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.pairs import plan_pairs
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.rules import Pattern
from tests.support import standins
from tests.support.environment import shared
from tests.support.hub import StandInHub, real_entries

pytestmark = pytest.mark.slow

STAND_IN = """#!/bin/sh
exec {python} -IS -c '
import os, runpy
plugins = runpy.run_path("{standins}")
plugins["{role}"]({{
    "source": "stand-ins/" + os.environ.get("MELTANO_EXTRACTOR_NAME", ""),
    "destination": "out/" + os.environ.get("MELTANO_EXTRACTOR_NAME", ""),
    "stream_maps": plugins["option"]("--config").get("stream_maps") or {{}},
}})
' "$@"
"""
ROLES = {"extractors": "tap", "mappers": "mapper", "loaders": "target"}


@pytest.fixture(scope="module")
def hub():
    with StandInHub(real_entries()) as server:
        yield server


def columns_read_by(stream_map):
    for column, expression in stream_map.items():
        if expression in (None, "__NULL__"):
            yield from () if column.startswith("__") else [column]
        elif column == "__key_properties__":
            yield from (key for key in expression if key not in stream_map)
        elif column not in ("__alias__", "__source__", "__else__"):
            nodes = list(ast.walk(ast.parse(str(expression))))
            called = {node.func for node in nodes if isinstance(node, ast.Call)}
            names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
            yield from names - {"config", "record", "_", "self", "datetime", "fake", "json"}


def source_for(workspace, extractor, pairs):
    settings = workspace.resolver.plugin(extractor).settings
    columns = defaultdict(set)
    for pattern in map(Pattern.parse, settings["_select"]):
        columns[pattern.stream].add(pattern.path[0])
    for extra in ("_metadata", "_schema"):
        for stream, rules in (settings[extra] or {}).items():
            columns[stream] |= {key for key, rule in rules.items() if isinstance(rule, dict)}
            columns[stream].add(rules.get("replication-key") or "id")
    configs = [settings.config(), *(m.config for p in pairs for m in p.mappings)]
    for config in configs:
        for stream, stream_map in (config.get("stream_maps") or {}).items():
            if isinstance(stream_map, dict):
                columns[stream_map.get("__source__", stream)].update(columns_read_by(stream_map))
    return {
        stream.replace("*", extractor.name.replace("-", "_")).replace("?", "x"): {
            "rows": 2,
            "columns": {**{c.replace("*", "x"): "string" for c in names}, "id": "integer"},
        }
        for stream, names in columns.items()
    }


def put_stand_ins(workspace, pairs):
    root = workspace.project.root
    (root / "stand-ins").mkdir()
    for plugin in workspace.project.plugins:
        environment = None if plugin.problem else environment_of(workspace, plugin)
        if environment:  # Of every type, since `prepare` installs whatever is missing.
            environment.install(make_empty, wait=None)
            assert environment.is_current()
        if plugin.problem or not (role := ROLES.get(plugin.type.value)):
            continue
        if environment and role != "target":
            sdk = environment.venv / "lib/python/site-packages/singer_sdk-0.50.0.dist-info"
            sdk.mkdir(parents=True, exist_ok=True)
        if role == "tap":
            source = source_for(workspace, plugin, [p for p in pairs if p.extractor is plugin])
            (root / "stand-ins" / f"{plugin.name}").write_text(json.dumps(source))
        folder = root if "/" in plugin.executable else root / "stand-ins" / "bin"
        script = ((environment.bin if environment else folder) / plugin.executable).resolve()
        assert script.is_relative_to(root)
        script.parent.mkdir(parents=True, exist_ok=True)
        names = {"python": sys.executable, "standins": standins.__file__, "role": role}
        script.write_text(STAND_IN.format(**names))
        script.chmod(0o755)


def make_empty(command):
    """In place of the installer: an environment whose Python has no package, and so no driver."""
    if command[1] == "venv":
        (python := Path(command[-1], "bin", "python")).parent.mkdir(parents=True)
        python.write_text(f'#!/bin/sh\nexec {sys.executable} -IS "$@"\n')
        python.chmod(0o755)


def pairs_of(project):
    """Those of its jobs, one for each other extractor, and one for each other mapping."""
    blocks = [block for name in project.jobs for block in valid_blocks(project, name)]
    pairs = [block for block in blocks if isinstance(block, Pair)]
    loaders = {each.extractor: each.loader for each in plan_pairs(project)}
    for extractor in project.plugins_of("extractors"):
        if not any(pair.extractor is extractor for pair in pairs):
            loader = loaders.get(extractor) or project.plugins_of("loaders")[0]
            pairs.append(Pair(extractor, loader))
    used = {mapping for pair in pairs for mapping in pair.mappings}
    pairs += [replace(pairs[0], mappings=(each,)) for each in project.mappings if each not in used]
    return list(dict.fromkeys(pairs))


def paste_unmatched(root, output):
    """Do as a refusal says, if it asks for one `unmatched` line. Tell whether it does."""
    asked = set(re.findall(r"of the (\w+) '(.+)':\n +unmatched: (.*)", output))
    if len(asked) != 1:
        return False
    [(kind, name, line)] = asked
    document = yaml.safe_load((root / "meltano.yml").read_text())
    [plugin] = [each for each in document["plugins"][f"{kind}s"] if each["name"] == name]
    plugin["annotations"] = {"dagster": {"unmatched": yaml.safe_load(line)}}
    (root / "meltano.yml").write_text(yaml.safe_dump(document, sort_keys=False))
    return True


# The errors of `check` that are not about a setting which the project leaves to its .env.
REAL_ERRORS = {
    "ArisK-5+modern-data-stack-meltano": [],
    "AutoIDM+shopify2athena": [],
    "Barsik-sus+nba-monte-carlo": ["schedule"],  # It names a loader that the project lacks.
    "DouweM+pixbyt": [],
    "EJOOSTEROP+mimodast": [],
    "GendarmerieNationale+barometre-numerique-etl": ["select"],  # The stand-in nests nothing.
    "MeltanoLabs+meltano-map-transform": [],
    "MeltanoLabs+tap-github": [],
    "MeltanoLabs+target-postgres": [],
    "Widen+dagster-meltano-example": [],
    "linuxfoundation+lfx-v1-sync-helper": [],
    "matsonj+nba-monte-carlo": [],
    "pnadolny13+meltano_example_implementations": [],
    "quantile-development+dagster-meltano": [],
    "stkbailey+homelab": [],
}
# All of them take a minute, so by default only two are run, which have stream maps.
CHOSEN = ["MeltanoLabs+meltano-map-transform", "Barsik-sus+nba-monte-carlo"]


@pytest.mark.parametrize("name", REAL_ERRORS if os.environ.get("ALL_PROJECTS") else CHOSEN)
def test_no_guard_stops_a_sound_project(project, hub, monkeypatch, name):
    root = project.root = shutil.copytree(shared("projects") / name, project.root.with_name("real"))
    for variable, value in {
        "MELTANO_HUB_URL": hub.url,
        "MELTANO_DATABASE_URI": f"sqlite:///{root}/.meltano/meltano.db",
        "MELTANO_STATE_BACKEND_URI": "systemdb",
        "MELTANO_AUTO_INSTALL": "false",
        "PATH": os.pathsep.join([str(root / "stand-ins" / "bin"), os.defpath]),
        # Should an installer start all the same, it can reach nothing.
        "UV_OFFLINE": "1",
        "UV_NO_CACHE": "1",
        "PIP_NO_INDEX": "1",
        "GIT_ALLOW_PROTOCOL": "file",
    }.items():
        monkeypatch.setenv(variable, value)

    def run(*words):
        result = project.cli("--log-level=warning", *words, ok=None)
        print("---", *words, "->", result.returncode, result.stderr.replace(str(root), ""))
        return result

    project.cli("lock", ok=None)  # The Hub has since dropped some file bundles.
    with Workspace(MeltanoProject(root)) as workspace:
        pairs = pairs_of(workspace.project)
        put_stand_ins(workspace, pairs)
    # The copies hold no dbt projects.
    unprepared = re.findall("could not be prepared: (.*).", run("prepare", "--no-install").stderr)
    assert set(unprepared) <= {"dbt", "dbt-duckdb"}
    refused = []
    for pair in pairs:
        words = ("run", *str(pair).split())
        first = run(*words)
        if first.returncode and paste_unmatched(root, first.stderr):
            first = run(*words)
        if first.returncode or run(*words).returncode:
            refused.append(words)
    found = json.loads(run("check", "--format=json").stdout)
    print(*(each["message"] for each in found["errors"] + found["warnings"]), sep="\n")
    codes = [each["code"] for each in found["errors"] if each["code"] != "missing-setting"]
    assert (refused, codes) == ([], REAL_ERRORS[name])
    assert all(list(root.glob(f"out/{pair.extractor.name}/*.jsonl")) for pair in pairs)
