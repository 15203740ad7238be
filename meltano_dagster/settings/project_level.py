"""The project's own settings, and the variables that every plugin starts from."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path

from meltano_dagster.project.entries import Environment
from meltano_dagster.project.keys import Written, unlocated, values_of
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.project.project_settings import PROJECT_SETTINGS
from meltano_dagster.settings import sources
from meltano_dagster.settings.expander import Expander
from meltano_dagster.settings.inputs import Inputs
from meltano_dagster.settings.sources import Store
from meltano_dagster.settings.values import Settings

_OWNER = "the project"


class ProjectLevel:
    def __init__(
        self,
        project: MeltanoProject,
        environment: Environment | None,
        inputs: Inputs,
        expander: Expander,
    ) -> None:
        self.expander = expander
        self.system_directory = Path(
            project.root, inputs.shell.get("MELTANO_SYS_DIR_ROOT") or ".meltano"
        ).resolve()
        outside = unlocated(
            {
                **inputs.shell,
                **inputs.forced_env,
                "MELTANO_PROJECT_ROOT": str(project.root),
                "MELTANO_ENVIRONMENT": environment.name if environment else "",
                "MELTANO_SYS_DIR_ROOT": str(self.system_directory),
                "MELTANO_USER_AGENT": "Meltano",
            }
        )
        root_env = expander.expand_env(project.env, {**inputs.dotenv, **outside})
        self._variables = {**outside, **root_env, **unlocated(inputs.forced_env)}
        names = partial(sources.variables_read, prefixes=["meltano"], aliases=True)
        self.settings = Settings(
            owner=_OWNER,
            definitions=PROJECT_SETTINGS,
            layers=[
                sources.values_layer(Store.OVERRIDE, unlocated(inputs.options), _OWNER),
                sources.variables_layer(Store.ENV, self._variables, names),
                sources.variables_layer(Store.DOTENV, inputs.dotenv, names),
                sources.values_layer(Store.FILE, project.settings, _OWNER),
                sources.default_layer,
            ],
            variables=values_of({**inputs.dotenv, **self._variables}),
            read_names=names,
            write_prefixes=["meltano"],
            expander=expander,
        )

    @cached_property
    def variables(self) -> Mapping[str, Written]:
        """The shell, the root `env` and the settings, without .env, which lies below them all."""
        return {**self._variables, **unlocated(self.settings.as_variables())}
