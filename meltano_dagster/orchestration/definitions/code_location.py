"""The code location that `meltano-dagster dev` serves."""

import json
import os
import warnings
from pathlib import Path

import dagster as dg

from meltano_dagster.files import write_atomically
from meltano_dagster.operations.dev import ENV_FILE_VARIABLE, PROBLEMS_VARIABLE, WARNING_FILTERS
from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from meltano_dagster.orchestration.definitions.build import definitions_of
from meltano_dagster.orchestration.internals import AUTOMATION_SENSOR
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.project.project import MeltanoProject


def _load() -> dg.Definitions:
    env_file, problems_file = map(os.environ.get, (ENV_FILE_VARIABLE, PROBLEMS_VARIABLE))
    # Plugins get the user's own filters, or those of .env.
    if filters := os.environ.pop("PYTHONWARNINGS", "").removesuffix(WARNING_FILTERS):
        os.environ["PYTHONWARNINGS"] = filters
    # No code here is the user's, so there is nothing that they could do about these.
    for category in (dg.BetaWarning, dg.PreviewWarning, dg.SupersessionWarning):
        warnings.simplefilter("ignore", category)
    with warnings.catch_warnings(record=bool(problems_file)) as caught:
        warnings.simplefilter("always", MeltanoProjectWarning)
        project = MeltanoProject(os.environ["MELTANO_PROJECT_ROOT"])
        definitions = definitions_of(
            ProjectAssets(project, env_file=Path(env_file) if env_file else None)
        )
    if problems_file:  # Each run loads this module again, and `dev` tells of a problem once.
        messages = [each.message for each in caught or ()]
        ours = [each.problem for each in messages if isinstance(each, MeltanoProjectWarning)]
        codes = {str(problem): problem.code for problem in ours}
        write_atomically(Path(problems_file), json.dumps(codes))
    # Dagster's own starts stopped. In a deployment it is left so, as its user may have others.
    steps = [each for each in definitions.assets or () if isinstance(each, dg.AssetsDefinition)]
    if any(spec.automation_condition for step in steps for spec in step.specs):
        sensor = dg.AutomationConditionSensorDefinition(
            AUTOMATION_SENSOR,
            target=dg.AssetSelection.all() | dg.AssetSelection.all_asset_checks(),
            default_status=dg.DefaultSensorStatus.RUNNING,
        )
        return dg.Definitions.merge(definitions, dg.Definitions(sensors=[sensor]))
    return definitions


defs = _load()
