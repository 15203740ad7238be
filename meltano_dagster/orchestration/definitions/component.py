"""A Meltano project as a component, for `dg`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator
from pydantic import BaseModel, ConfigDict, Field

from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.orchestration.definitions.build import build_meltano_definitions
from meltano_dagster.orchestration.execution.overrides import RESOURCE_KEY
from meltano_dagster.orchestration.execution.resource import MeltanoResource
from meltano_dagster.orchestration.internals import TranslationFnResolver, resolver_parts
from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator, MeltanoStreamData
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.singer.catalog import Stream

Translation = Callable[[dg.AssetSpec, Any], dg.AssetSpec]


class _ScaffoldParameters(BaseModel):
    project_path: str = Field(description="The folder that holds meltano.yml.")


class _Scaffolder(dg.Scaffolder[_ScaffoldParameters]):
    """The writer of a new component's `defs.yaml`."""

    @classmethod
    def get_scaffold_params(cls) -> type[_ScaffoldParameters]:
        return _ScaffoldParameters

    def scaffold(self, request: dg.ScaffoldRequest[_ScaffoldParameters]) -> None:
        project = MeltanoProject(request.params.project_path)
        relative = os.path.relpath(project.root, request.project_root or Path.cwd())
        dg.scaffold_component(request, {"project": f"{{{{ context.project_root }}}}/{relative}"})


def _stream_variables(data: MeltanoStreamData) -> Mapping[str, Any]:
    """What a `translation` can use. Before `prepare`, the extractor stands for its streams."""
    stream = data.stream or Stream(data.extractor.name, data.extractor.name)
    return {"data": data, "extractor": data.extractor, "loader": data.loader, "stream": stream}


_resolve_node, _NODE_TYPE = resolver_parts(TranslationFnResolver(lambda node: {"node": node}))


def _resolve_dbt_translator(context: dg.ResolutionContext, given: Any) -> DagsterDbtTranslator:
    if not isinstance(given, str):
        return _NodeTranslator(_resolve_node(context, given))
    translator = context.resolve_value(given)
    if not isinstance(translator, DagsterDbtTranslator):
        raise dg.DagsterInvalidDefinitionError(
            "`dbt_translator` must be a mapping of asset attributes, or a template variable "
            "that is a DagsterDbtTranslator, such as '{{ my_translator }}'."
        )
    return translator


def _resolve_resources(context: dg.ResolutionContext, given: Mapping[str, Any]) -> dict[str, Any]:
    resources = dict(context.resolve_value(given))
    if isinstance(options := resources.get(RESOURCE_KEY), Mapping):
        if unknown := sorted(options.keys() - MeltanoResource.model_fields.keys()):
            raise ConfigurationError(
                f"The resource '{RESOURCE_KEY}' has no option '{unknown[0]}'.",
                suggest(unknown[0], MeltanoResource.model_fields),
            )
        resources[RESOURCE_KEY] = MeltanoResource(**options)
    return resources


@dg.scaffold_with(_Scaffolder)
class MeltanoProjectComponent(dg.Component, dg.Model, dg.Resolvable):
    """The assets, jobs, schedules and sensors of a Meltano project.

    Its attributes are the arguments of `build_meltano_definitions`. To change the streams' assets,
    give a `translation`, or subclass it and override `get_asset_spec`.

    Example:
        ```yaml
        type: meltano_dagster.MeltanoProjectComponent
        attributes:
          project: '{{ context.project_root }}/meltano'
          translation:
            group_name: 'raw_{{ stream.id }}'
        ```
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    project: str = Field(description="The folder that holds meltano.yml, from this file's own.")
    environment: str | None = Field(
        default=None,
        description="The Meltano environment. By default, the one Meltano would choose.",
    )
    prefix: str | None = Field(
        default=None, description="Goes before every name and key, to keep two projects apart."
    )
    exclude: list[str] | None = Field(
        default=None,
        description="Plugins, or pairs such as 'tap-a target-b', that are to have no assets here.",
    )
    translation: Annotated[
        Translation | None, TranslationFnResolver[MeltanoStreamData](_stream_variables)
    ] = None
    dbt_translator: Annotated[
        DagsterDbtTranslator | None,
        dg.Resolver(
            _resolve_dbt_translator,
            model_field_type=_NODE_TYPE,
            description="Attributes for dbt's assets, or a DagsterDbtTranslator.",
            inject_before_resolve=False,
        ),
    ] = None
    resources: Annotated[
        dict[str, Any] | None,
        dg.Resolver(
            _resolve_resources,
            description="Resources by key. `meltano` may be a mapping of its options.",
            inject_before_resolve=False,
        ),
    ] = None

    def get_asset_spec(self, data: MeltanoStreamData) -> dg.AssetSpec:
        """A stream's spec, to which any `translation` is then applied."""
        return DagsterMeltanoTranslator().get_asset_spec(data)

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_meltano_definitions(
            context.path / self.project,
            environment=self.environment,
            translator=_StreamTranslator(self),
            dbt_translator=self.dbt_translator,
            exclude=self.exclude or (),
            resources=self.resources,
            prefix=self.prefix,
        )


class _StreamTranslator(DagsterMeltanoTranslator):
    """A translator that asks a component."""

    def __init__(self, component: MeltanoProjectComponent) -> None:
        self._component = component

    def get_asset_spec(self, data: MeltanoStreamData) -> dg.AssetSpec:
        spec, translation = self._component.get_asset_spec(data), self._component.translation
        return translation(spec, data) if translation else spec


class _NodeTranslator(DagsterDbtTranslator):
    """dagster-dbt's translator, with the attributes that YAML gives each node."""

    def __init__(self, translation: Translation) -> None:
        super().__init__()
        self._translation = translation

    def get_asset_spec(
        self, manifest: Mapping[str, Any], unique_id: str, project: Any
    ) -> dg.AssetSpec:
        spec = super().get_asset_spec(manifest, unique_id, project)
        return self._translation(spec, self.get_resource_props(manifest, unique_id))
