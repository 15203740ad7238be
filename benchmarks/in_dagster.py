"""Workloads inside Dagster: loading definitions, and running the example's job."""

import os
import re
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.examples import copy_of, job_side
from benchmarks.measuring import Contest, Side, Workload, require, run
from tests.support.environment import CLI, REPOSITORY, meltano
from tests.support.project import Project

_OUR_DEFINITIONS = """\
from meltano_dagster import build_meltano_definitions
defs = build_meltano_definitions(".")
"""
_PEERS_DEFINITIONS = """\
from dagster import Definitions, JobDefinition
from dagster_meltano import load_jobs_from_meltano_project
found = load_jobs_from_meltano_project(".")
defs = Definitions(jobs=[each for each in found if isinstance(each, JobDefinition)])
"""


@contextmanager
def _definitions(folder, scale):
    from benchmarks.definitions import COLUMNS, STREAMS, extractors

    pairs, project = 100 * scale, Project(folder)
    project.source({stream: {"rows": 0, "columns": COLUMNS} for stream in STREAMS})
    project.document["plugins"]["extractors"] = list(map(project.extractor, extractors(pairs)))
    run([CLI, "prepare"], project.save().root)

    script = [sys.executable, "-m", "benchmarks.definitions"]
    check = partial(_check_definitions, pairs * len(STREAMS), set())
    sides = [
        Side([*script, side, folder, str(pairs)], REPOSITORY, check, own_time=_seconds)
        for side in ("ours", "by-hand")
    ]
    title = f"Loading {pairs:,} pairs of {len(STREAMS)} streams, beside the same written by hand"
    yield Contest(title, *sides, is_warm=True)


def _check_definitions(streams, digests, output):
    found = re.search(r"(\d+) assets, (\d+) checks, digest (\w+)", output)
    require("the number of assets and checks", (int(found[1]), int(found[2])), (streams, streams))
    digests.add(found[3])
    require("the number of different sets of jobs", len(digests), 1)


def _seconds(output):
    return float(re.search(r"([\d.]+) seconds", output)[1])


@contextmanager
def _job(folder, _scale):
    ours, peer = (copy_of("example", folder / name) for name in ("ours", "peer"))
    run([CLI, "prepare"], ours)
    run([meltano(), "install"], peer)
    yield Contest(
        "The example's job in Dagster, beside dagster-meltano 1.5.5",
        _executing(ours, Path(sys.executable).parent, _OUR_DEFINITIONS),
        _executing(peer, REPOSITORY / ".peers/dagster-meltano/bin", _PEERS_DEFINITIONS),
        is_warm=True,
    )


def _executing(root, programs, definitions):
    """Each side has Dagster's default storage, on disk, and its own default executor."""
    (root / "definitions.py").write_text(definitions)
    (home := root / "dagster-home").mkdir()
    (home / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
    path = os.pathsep.join([str(Path(meltano()).parent), os.environ["PATH"]])
    dagster = ["env", f"PATH={path}", f"DAGSTER_HOME={home}", programs / "dagster"]
    return job_side(
        [*dagster, "job", "execute", "-f", "definitions.py", "-j", "refresh_shop"], root
    )


WORKLOADS = [
    Workload("definitions", _definitions, goal=0.5, rounds=1),
    Workload("dagster", _job, scales=False, rounds=1),
]
