"""Serves the Meltano project in MELTANO_PROJECT_ROOT, or else the example."""

import os
from pathlib import Path

from meltano_dagster import build_meltano_definitions

defs = build_meltano_definitions(
    os.environ.get("MELTANO_PROJECT_ROOT") or Path(__file__).parent / "example"
)
