"""The code location that `meltano-dagster dev` serves."""

import os
from pathlib import Path

from meltano_dagster.operations.dev import ENV_FILE_VARIABLE
from meltano_dagster.orchestration.definitions.build import definitions_of
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.project.project import MeltanoProject

_env_file = os.environ.get(ENV_FILE_VARIABLE)

defs = definitions_of(
    ProjectAssets(
        MeltanoProject(os.environ["MELTANO_PROJECT_ROOT"]),
        env_file=Path(_env_file) if _env_file else None,
    )
)
