"""The translator that puts a user's own `@dbt_assets` downstream of a project's streams."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator, DagsterDbtTranslatorSettings, DbtProject

from meltano_dagster.dbt.manifest import Node, runnable_nodes, upstream_of
from meltano_dagster.dbt.sources import link_sources, sources_of
from meltano_dagster.orchestration.project import ProjectAssets, ProjectLike
from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator
from meltano_dagster.singer.catalog import Stream


def stream_assets(
    project_assets: ProjectAssets,
) -> dict[tuple[str, ...], tuple[dg.AssetSpec, Stream]]:
    """Each prepared stream and its asset, by the names of its loader, its extractor and itself."""
    found: dict[tuple[str, ...], tuple[dg.AssetSpec, Stream]] = {}
    for planned in project_assets.pairs.values():
        extractor, loader = planned.extractor, planned.loader
        known = project_assets.prepared_pair(extractor, loader)
        for stream in known.streams if known else ():
            spec = project_assets.spec(extractor, loader, stream)
            found[loader.name, extractor.name, stream.id] = spec, stream
    return found


class MeltanoDbtTranslator(DagsterDbtTranslator):
    """A translator for your own `@dbt_assets`, in which a source is the stream that loads it.

    The dbt project need not be a plugin of the Meltano project, but that must have been prepared.
    Subclass this as you would dagster-dbt's own translator.

    Args:
        project: A Meltano project, or its folder.
        environment: As given to `build_meltano_definitions`.
        translator: As given to `build_meltano_definitions`.
        prefix: As given to `build_meltano_definitions`.
        settings: dagster-dbt's settings.

    Example:
        >>> from dagster_dbt import DbtCliResource, dbt_assets
        >>> def models_of(manifest):
        ...     translator = MeltanoDbtTranslator("example")
        ...     @dbt_assets(manifest=manifest, dagster_dbt_translator=translator)
        ...     def models(context: dg.AssetExecutionContext, dbt: DbtCliResource):
        ...         yield from dbt.cli(["build"], context=context).stream()
        ...     return models
    """

    def __init__(
        self,
        project: ProjectLike,
        *,
        environment: str | None = None,
        translator: DagsterMeltanoTranslator | None = None,
        prefix: str | None = None,
        settings: DagsterDbtTranslatorSettings | None = None,
    ) -> None:
        # Two sources may read the table of one stream.
        settings = settings or DagsterDbtTranslatorSettings()
        super().__init__(replace(settings, enable_duplicate_source_asset_keys=True))
        self._project_assets = ProjectAssets.of(project, environment, translator, prefix)
        self._manifest: Mapping[str, Any] | None = None
        self._nodes: Mapping[str, Node] = {}
        self._streams: dict[str, list[dg.AssetKey]] = {}

    def get_asset_spec(
        self, manifest: Mapping[str, Any], unique_id: str, project: DbtProject | None
    ) -> dg.AssetSpec:
        """A node's spec. A model depends on every stream that fills one of its sources."""
        self._link(manifest)
        spec = super().get_asset_spec(manifest, unique_id, project)
        if streams := self._streams.get(unique_id):  # Whatever a subclass makes of keys.
            return spec.replace_attributes(key=streams[0])
        parents = upstream_of(self._nodes, unique_id) if unique_id in self._nodes else ()
        read = {key for parent in parents for key in self._streams.get(parent, ())}
        more = read - {dep.asset_key for dep in spec.deps}
        return spec.merge_attributes(deps=sorted(more)) if more else spec

    def get_asset_key(self, dbt_resource_props: Node) -> dg.AssetKey:
        streams = self._streams.get(dbt_resource_props["unique_id"])
        return streams[0] if streams else super().get_asset_key(dbt_resource_props)

    def _link(self, manifest: Mapping[str, Any]) -> None:
        if manifest is self._manifest:
            return
        self._manifest, self._nodes = manifest, runnable_nodes(manifest)
        assets = stream_assets(self._project_assets)
        loaded = {k: v for k, v in self._project_assets.prepared.tables.items() if k[:3] in assets}
        self._streams = {
            source: [assets[name][0].key for name in sorted({key[:3] for key in keys})]
            for source, keys in link_sources(sources_of(manifest), loaded).items()
        }
