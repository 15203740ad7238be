"""Run a Meltano project as Dagster assets, with no Meltano installed.

Example:
    >>> from meltano_dagster import build_meltano_definitions
    >>> defs = build_meltano_definitions("example")
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meltano_dagster.orchestration.definitions.assets import meltano_assets
    from meltano_dagster.orchestration.definitions.build import build_meltano_definitions
    from meltano_dagster.orchestration.definitions.component import MeltanoProjectComponent
    from meltano_dagster.orchestration.definitions.dbt_translator import MeltanoDbtTranslator
    from meltano_dagster.orchestration.execution.io_manager import (
        MeltanoStateIOManager,
        StreamReference,
    )
    from meltano_dagster.orchestration.execution.resource import MeltanoResource
    from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator, MeltanoStreamData
    from meltano_dagster.project.project import MeltanoProject

__all__ = [
    "DagsterMeltanoTranslator",
    "MeltanoDbtTranslator",
    "MeltanoProject",
    "MeltanoProjectComponent",
    "MeltanoResource",
    "MeltanoStateIOManager",
    "MeltanoStreamData",
    "StreamReference",
    "build_meltano_definitions",
    "meltano_assets",
]

# Imported when first used, so that the command line never waits for Dagster to load.
_MODULES = {
    "DagsterMeltanoTranslator": "orchestration.translator",
    "MeltanoDbtTranslator": "orchestration.definitions.dbt_translator",
    "MeltanoProject": "project.project",
    "MeltanoProjectComponent": "orchestration.definitions.component",
    "MeltanoResource": "orchestration.execution.resource",
    "MeltanoStateIOManager": "orchestration.execution.io_manager",
    "MeltanoStreamData": "orchestration.translator",
    "StreamReference": "orchestration.execution.io_manager",
    "build_meltano_definitions": "orchestration.definitions.build",
    "meltano_assets": "orchestration.definitions.assets",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
