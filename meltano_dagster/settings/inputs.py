"""What decides a setting besides the project's files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from meltano_dagster.project.keys import Written


@dataclass(frozen=True, repr=False)
class Inputs:
    shell: Mapping[str, str] = field(default_factory=dict)
    dotenv: Mapping[str, Written] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The project's own settings, as the command line gives them."""
    forced_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that beat every level of `env`, as Dagster's launchpad gives them."""
    forced_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Settings and extras that beat every store, by the plugin's name."""
