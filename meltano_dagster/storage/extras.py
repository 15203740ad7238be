"""Libraries that come with an optional extra."""

from __future__ import annotations

import importlib
from typing import Any

from meltano_dagster.errors import ConfigurationError


def import_extra(module: str, *, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigurationError(
            f"{purpose} needs {module}, which cannot be imported: {error}.",
            f"Install it beside meltano-dagster: pip install {package}",
        ) from None
