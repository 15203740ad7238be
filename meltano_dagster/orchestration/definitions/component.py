"""A Meltano project as a component, for `dg`."""

import os
from pathlib import Path

import dagster as dg
from pydantic import BaseModel, Field

from meltano_dagster.orchestration.definitions.build import build_meltano_definitions
from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator, MeltanoStreamData
from meltano_dagster.project.project import MeltanoProject


class _ScaffoldParameters(BaseModel):
    project_path: str = Field(description="The folder that holds meltano.yml.")


class _Scaffolder(dg.Scaffolder[_ScaffoldParameters]):
    @classmethod
    def get_scaffold_params(cls) -> type[_ScaffoldParameters]:
        return _ScaffoldParameters

    def scaffold(self, request: dg.ScaffoldRequest[_ScaffoldParameters]) -> None:
        project = MeltanoProject(request.params.project_path)
        relative = os.path.relpath(project.root, request.project_root or Path.cwd())
        dg.scaffold_component(request, {"project": f"{{{{ context.project_root }}}}/{relative}"})


@dg.scaffold_with(_Scaffolder)
class MeltanoProjectComponent(dg.Component, dg.Model, dg.Resolvable):
    """The assets, jobs, schedules and sensors of a Meltano project.

    Subclass it and override `get_asset_spec` to change how the streams' assets look.

    Example:
        ```yaml
        type: meltano_dagster.MeltanoProjectComponent
        attributes:
          project: '{{ context.project_root }}/meltano'
        ```
    """

    project: str = Field(description="The folder that holds meltano.yml, from this file's own.")
    environment: str | None = Field(
        default=None,
        description="The Meltano environment. By default, the one Meltano would choose.",
    )
    prefix: str | None = Field(
        default=None, description="Goes before every name and key, to keep two projects apart."
    )

    def get_asset_spec(self, data: MeltanoStreamData) -> dg.AssetSpec:
        return DagsterMeltanoTranslator().get_asset_spec(data)

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_meltano_definitions(
            context.path / self.project,
            environment=self.environment,
            translator=_ComponentTranslator(self),
            prefix=self.prefix,
        )


class _ComponentTranslator(DagsterMeltanoTranslator):
    def __init__(self, component: MeltanoProjectComponent) -> None:
        self._component = component

    def get_asset_spec(self, data: MeltanoStreamData) -> dg.AssetSpec:
        return self._component.get_asset_spec(data)
