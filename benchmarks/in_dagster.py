"""Workloads inside Dagster: loading definitions, and running the example's job."""

import os
import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import definitions
from benchmarks.examples import example_job
from benchmarks.measuring import Contest, Side, Workload, require, run
from tests.support.environment import CLI, REPOSITORY, meltano
from tests.support.project import Project

_PEER = REPOSITORY / ".peers/dagster-meltano/bin/dagster"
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


def write_pairs(root, pairs):
    project = Project(root)
    project.source({s: {"rows": 0, "columns": definitions.COLUMNS} for s in definitions.STREAMS})
    extractors = [project.extractor(name) for name in definitions.extractors(pairs)]
    project.document["plugins"]["extractors"] = extractors
    project.save()
    run([CLI, "prepare"], root)
