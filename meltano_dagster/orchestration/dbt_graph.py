"""A dbt plugin's manifest, with its sources joined to the streams that load them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator, DagsterDbtTranslatorSettings

from meltano_dagster.dbt import log
from meltano_dagster.dbt.commands import is_dbt
from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.files import read_json
from meltano_dagster.operations.prepared import PreparedDbt, dbt_directory
from meltano_dagster.orchestration.attributes import (
    automation_condition,
    code_reference,
    owners_and_tags,
    report,
)
from meltano_dagster.orchestration.internals import DbtCoreCliEventMessage
from meltano_dagster.orchestration.load_events import AssetEvent, PairEvents, materialization
from meltano_dagster.orchestration.names import CheckSpec
from meltano_dagster.orchestration.scope import Scope
from meltano_dagster.orchestration.translator import group_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.pairs import pair_key

Node = Mapping[str, Any]
_BUILT_TYPES = ("model", "seed", "snapshot")


class LinkingTranslator(DagsterDbtTranslator):
    """dagster-dbt's own specs, but for the keys of sources and for the plugin's annotations."""

    def __init__(
        self, scope: Scope, plugin: Plugin, prepared: PreparedDbt, taken: Collection[dg.AssetKey]
    ) -> None:
        settings = DagsterDbtTranslatorSettings(
            enable_duplicate_source_asset_keys=True,
            enable_source_tests_as_checks=True,
            enable_source_metadata=False,
        )
        super().__init__(settings)
        self._scope, self._plugin, self._taken = scope, plugin, taken
        self._directory = Path(scope.project.root, prepared.project_directory).resolve()
        self._attributes = owners_and_tags(plugin.annotations, plugin.location)
        self.notes = prepared.notes
        self.links: dict[str, dg.AssetKey] = {}
        events = {
            key: PairEvents(scope, planned.extractor, planned.loader)
            for key, planned in scope.pairs.items()
        }
        for source, (loader, extractor, stream) in prepared.links.items():
            if pair := events.get(pair_key(extractor, loader)):
                self.links[source] = pair.key(stream)

    def get_asset_key(self, dbt_resource_props: Node) -> dg.AssetKey:
        node = dbt_resource_props
        key = self.links.get(node["unique_id"]) or super().get_asset_key(node)
        meta = node.get("config", {}).get("meta") or node.get("meta") or {}
        if node["unique_id"] in self.links or meta.get("dagster", {}).get("asset_key"):
            return key
        key = self._scope.prefixed(key)
        # Another dbt project has a model of this name.
        return key.with_prefix(self._plugin.name) if key in self._taken else key

    def get_metadata(self, dbt_resource_props: Node) -> Mapping[str, Any]:
        path = self._directory / dbt_resource_props.get("original_file_path", "")
        reference = code_reference(Location(path, 1)) if path.is_file() else {}
        return {**super().get_metadata(dbt_resource_props), **reference}

    def get_group_name(self, dbt_resource_props: Node) -> str | None:
        own = super().get_group_name(dbt_resource_props)
        return group_name(own or self._plugin.annotations.group or self._plugin.name)

    def get_owners(self, dbt_resource_props: Node) -> list[str]:
        return list(super().get_owners(dbt_resource_props) or self._attributes["owners"])

    def get_tags(self, dbt_resource_props: Node) -> Mapping[str, str]:
        return {**self._attributes["tags"], **super().get_tags(dbt_resource_props)}

    def get_automation_condition(
        self, dbt_resource_props: Node
    ) -> dg.AutomationCondition[Any] | None:
        own = super().get_automation_condition(dbt_resource_props)
        return own or automation_condition(self._plugin)

    def get_asset_check_spec(
        self, asset_spec: dg.AssetSpec, manifest: Node, unique_id: str, project: Any
    ) -> dg.AssetCheckSpec | None:
        spec = super().get_asset_check_spec(asset_spec, manifest, unique_id, project)
        return spec and CheckSpec(
            spec.name,
            asset=spec.asset_key,
            description=spec.description or manifest["nodes"][unique_id].get("description") or None,
            additional_deps=spec.additional_deps,
            blocking=spec.blocking,
            metadata=spec.metadata,
        )


@dataclass(frozen=True, eq=False)
class DbtGraph:
    """`plugin` builds its assets. Other plugins on the same dbt project report to them too."""

    plugin: Plugin
    manifest: Mapping[str, Any]
    translator: LinkingTranslator

    def key(self, unique_id: str) -> dg.AssetKey:
        return self.translator.get_asset_spec(self.manifest, unique_id, None).key

    def built_nodes(self) -> list[str]:
        return [
            unique_id
            for unique_id, node in self.manifest["nodes"].items()
            if node["resource_type"] in _BUILT_TYPES
            and node["config"].get("materialized") != "ephemeral"
        ]

    def events(self, raw: dict[str, Any]) -> Iterator[AssetEvent]:
        node, message = log.node_of(raw), log.message_of(raw)
        if node not in self.manifest["nodes"]:  # It was added after the last `prepare`.
            return
        parsed = DbtCoreCliEventMessage(raw_event=raw, event_history_metadata={})
        for event in parsed.to_default_asset_events(self.manifest, self.translator):
            if isinstance(event, dg.AssetMaterialization):
                yield materialization(event.asset_key, event.metadata)
            elif isinstance(event, dg.AssetCheckEvaluation):
                yield dg.AssetCheckEvaluation(
                    asset_key=event.asset_key,
                    check_name=event.check_name,
                    passed=event.passed,
                    severity=event.severity,
                    metadata=event.metadata,
                    description=None if event.passed else message,
                )
            elif isinstance(event, dg.AssetObservation):
                yield dg.AssetObservation(event.asset_key, message, event.metadata)
        if log.went_wrong(raw) and self.manifest["nodes"][node]["resource_type"] in _BUILT_TYPES:
            yield dg.AssetObservation(self.key(str(node)), message, {"status": "error"})


def dbt_graphs(scope: Scope) -> dict[str, DbtGraph]:
    """By plugin name, for the plugins whose dbt project has been parsed."""
    by_directory: dict[str, DbtGraph] = {}
    taken: set[dg.AssetKey] = set()
    graphs = {}
    for plugin in filter(is_dbt, scope.project.plugins):
        if plugin.problem or not (prepared := scope.prepared.dbt.get(plugin.name)):
            continue
        if prepared.project_directory not in by_directory:
            try:
                manifest = read_json(
                    dbt_directory(scope.workspace(), plugin.name) / "manifest.json"
                )
            except ConfigurationError as error:
                report(error.problem)
                continue
            graph = DbtGraph(
                plugin, manifest, LinkingTranslator(scope, plugin, prepared, set(taken))
            )
            taken.update(map(graph.key, graph.built_nodes()))
            by_directory[prepared.project_directory] = graph
        graphs[plugin.name] = by_directory[prepared.project_directory]
    return graphs
