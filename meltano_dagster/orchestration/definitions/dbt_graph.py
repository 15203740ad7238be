"""A dbt plugin's manifest as asset specs, with its sources joined to the streams that load them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator, DagsterDbtTranslatorSettings

from meltano_dagster.dbt import log
from meltano_dagster.dbt.commands import dbt_plugins
from meltano_dagster.dbt.manifest import Node, declared_on, has_asset_key, is_built, is_enabled_test
from meltano_dagster.dbt.prepare import PreparedDbt
from meltano_dagster.dbt.project import packages_directory, project_name
from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.files import read_json
from meltano_dagster.orchestration.attributes import (
    automation_condition,
    code_reference,
    owners_and_tags,
    report,
)
from meltano_dagster.orchestration.execution.results import (
    COLUMNS_CHECK,
    AssetEvent,
    PairEvents,
    materialization,
)
from meltano_dagster.orchestration.internals import DbtCoreCliEventMessage
from meltano_dagster.orchestration.names import CheckSpec
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.orchestration.translator import group_name
from meltano_dagster.project.pairs import pair_key
from meltano_dagster.project.plugin import Plugin


class NodeTranslator(DagsterDbtTranslator):
    """dagster-dbt's own specs, but for their keys and for the plugin's annotations."""

    def __init__(self, plugin: Plugin, keys: Mapping[str, dg.AssetKey], directory: Path) -> None:
        super().__init__(DagsterDbtTranslatorSettings(enable_source_metadata=False))
        self._plugin, self._keys = plugin, keys
        self._own_folder = {project_name(directory): directory}
        self._packages = packages_directory(directory)
        self._attributes = owners_and_tags(plugin.annotations, plugin.location)
        self._automation = automation_condition(plugin)

    def get_asset_key(self, dbt_resource_props: Node) -> dg.AssetKey:
        known = self._keys.get(dbt_resource_props["unique_id"])
        return known or super().get_asset_key(dbt_resource_props)

    def get_metadata(self, dbt_resource_props: Node) -> Mapping[str, Any]:
        package = dbt_resource_props["package_name"]
        folder = self._own_folder.get(package, self._packages / package)
        path = (folder / dbt_resource_props["original_file_path"]).resolve()
        reference = code_reference(Location(path, 1)) if path.is_file() else {}
        return {**super().get_metadata(dbt_resource_props), **reference}

    def get_group_name(self, dbt_resource_props: Node) -> str | None:
        own = super().get_group_name(dbt_resource_props)
        return group_name(own or self._plugin.annotations.group or self._plugin.name)

    def get_owners(self, dbt_resource_props: Node) -> list[str]:
        return list(super().get_owners(dbt_resource_props) or self._attributes["owners"] or ())

    def get_tags(self, dbt_resource_props: Node) -> Mapping[str, str]:
        return {**self._attributes["tags"], **super().get_tags(dbt_resource_props)}

    def get_automation_condition(
        self, dbt_resource_props: Node
    ) -> dg.AutomationCondition[Any] | None:
        return super().get_automation_condition(dbt_resource_props) or self._automation


WHY_UNLINKED = "meltano/why_unlinked"


@dataclass(frozen=True, eq=False)
class DbtGraph:
    """`plugin` builds its assets. Other plugins on the same dbt project report to them too."""

    plugin: Plugin
    manifest: Mapping[str, Any] = field(default_factory=lambda: {"nodes": {}})
    translator: DagsterDbtTranslator = field(default_factory=DagsterDbtTranslator)
    specs: Mapping[str, dg.AssetSpec] = field(default_factory=dict)
    checks: Mapping[str, dg.AssetCheckSpec] = field(default_factory=dict)
    """Both are by unique ID."""
    error: str | None = None
    """Why it has no assets, though dbt has parsed it."""

    def events(self, raw: log.LogEvent) -> Iterator[AssetEvent]:
        node, message = log.node_of(raw), log.message_of(raw)
        if node not in self.manifest["nodes"]:  # It was added after the last `prepare`.
            return
        parsed = DbtCoreCliEventMessage(raw_event=raw, event_history_metadata={})
        for event in parsed.to_default_asset_events(self.manifest, self.translator):
            if isinstance(event, dg.AssetMaterialization):
                yield materialization(event.asset_key, event.metadata)
            elif isinstance(event, dg.AssetCheckEvaluation) and node in self.checks:
                yield dg.AssetCheckEvaluation(
                    asset_key=event.asset_key,
                    check_name=event.check_name,
                    passed=event.passed,
                    severity=event.severity,
                    metadata=event.metadata,
                    description=None if event.passed else message,
                )
            elif isinstance(event, dg.AssetObservation):
                yield dg.AssetObservation(event.asset_key, message or None, event.metadata)
        if node in self.specs and log.went_wrong(raw):
            yield dg.AssetObservation(self.specs[node].key, message, {"status": log.status_of(raw)})


def dbt_graphs(project_assets: ProjectAssets) -> dict[str, DbtGraph]:
    """By plugin name, for the plugins whose dbt project has been parsed."""
    by_directory: dict[str, DbtGraph] = {}
    builder = _GraphBuilder(project_assets)
    graphs = {}
    for plugin in dbt_plugins(project_assets.project.plugins):
        if plugin.problem or not (prepared := project_assets.prepared.dbt.get(plugin.name)):
            continue
        if prepared.project_directory not in by_directory:
            try:
                graph = builder.build(plugin, prepared)
            except Exception as error:  # noqa: BLE001  (`meta.dagster` may hold anything at all.)
                message = f"The models of the {plugin} cannot be made assets: {error}"
                report(Problem(message, location=plugin.location))
                graph = DbtGraph(plugin, error=message)
            by_directory[prepared.project_directory] = graph
        graphs[plugin.name] = by_directory[prepared.project_directory]
    return graphs


class _GraphBuilder:
    """Keeps each dbt project's keys apart from those of the streams and the projects before it."""

    def __init__(self, project_assets: ProjectAssets) -> None:
        self._project_assets = project_assets
        self._pairs = {
            key: PairEvents(project_assets, planned.extractor, planned.loader)
            for key, planned in project_assets.pairs.items()
        }
        self._taken = {
            key for p in self._pairs.values() for key in project_assets.keys(p.extractor, p.loader)
        }
        self._checks = {dg.AssetCheckKey(key, COLUMNS_CHECK) for key in self._taken}
        self._unlinked: dict[dg.AssetKey, Mapping[str, Any]] = {}

    def build(self, plugin: Plugin, prepared: PreparedDbt) -> DbtGraph:
        manifest = read_json(
            self._project_assets.workspace().dbt_directory(plugin.name) / "manifest.json"
        )
        directory = Path(self._project_assets.project.root, prepared.project_directory).resolve()
        own_package = project_name(directory)
        built = sorted(
            filter(is_built, manifest["nodes"].values()),
            # Who asks first has the plain key.
            key=lambda n: (not has_asset_key(n), n["package_name"] != own_package, n["unique_id"]),
        )
        keys = self._keys(plugin, built, manifest["sources"], prepared)
        translator = NodeTranslator(plugin, keys, directory)
        for source, note in prepared.notes.items():
            if node := manifest["sources"].get(source):
                self._unlinked.setdefault(keys[source], _facts_of_source(translator, node, note))
        specs = {
            node["unique_id"]: self._spec(translator, manifest, node["unique_id"]) for node in built
        }
        # Dagster validates owners and the like only here.
        dg.AssetsDefinition(specs=list(specs.values()))
        checks = dict(self._check_specs(translator, manifest, specs))
        self._taken.update(spec.key for spec in specs.values())
        return DbtGraph(plugin, manifest, translator, specs, checks)

    def _keys(
        self, plugin: Plugin, built: list[Node], sources: Mapping[str, Node], prepared: PreparedDbt
    ) -> dict[str, dg.AssetKey]:
        default = DagsterDbtTranslator().get_asset_key
        owners: dict[dg.AssetKey, str] = {}

        def first_free(node: Node, prefixes: list[list[str]], *, shared: bool) -> dg.AssetKey:
            key = default(node)
            choices = [
                self._project_assets.prefixed(key.with_prefix(prefix)) for prefix in prefixes
            ]
            for choice in [key] if has_asset_key(node) else choices:
                if choice not in owners and (shared or choice not in self._taken):
                    return choice
            raise ConfigurationError(
                f"{node['unique_id']} would have the key {key.to_user_string()} of another asset.",
                "Give it another with `meta: {dagster: {asset_key: [...]}}`.",
            )

        for node in built:
            prefixes = [[], [plugin.name], [plugin.name, node["package_name"]]]
            owners[first_free(node, prefixes, shared=False)] = node["unique_id"]
        keys = {unique_id: key for key, unique_id in owners.items()}
        for unique_id, node in sources.items():
            link = prepared.links.get(unique_id)
            if link and (pair := self._pairs.get(pair_key(link[1], link[0]))):
                keys[unique_id] = pair.key(link[2])
            else:
                keys[unique_id] = first_free(node, [[], ["sources"]], shared=True)
        return keys

    def _spec(self, translator: NodeTranslator, manifest: Node, unique_id: str) -> dg.AssetSpec:
        """An unlinked source is only depended on, so that the user can define an asset for it."""
        spec = translator.get_asset_spec(manifest, unique_id, None)
        keys = sorted(dep.asset_key for dep in spec.deps)
        return spec.replace_attributes(
            deps=[dg.AssetDep(key, metadata=self._unlinked.get(key)) for key in keys]
        )

    def _check_specs(
        self, translator: NodeTranslator, manifest: Node, specs: Mapping[str, dg.AssetSpec]
    ) -> Iterator[tuple[str, dg.AssetCheckSpec]]:
        in_graph = {spec.key for spec in specs.values()}
        in_graph.update(dep.asset_key for spec in specs.values() for dep in spec.deps)
        for unique_id, test in sorted(manifest["nodes"].items()):
            if not is_enabled_test(test):
                continue
            test["attached_node"] = declared_on(test)  # dagster-dbt goes by this.
            for parent in test["depends_on"]["nodes"]:
                if parent not in specs and parent not in manifest["sources"]:
                    continue
                tested = translator.get_asset_spec(manifest, parent, None)
                if not (spec := translator.get_asset_check_spec(tested, manifest, unique_id, None)):
                    continue
                test["name"] = self._free_name(tested.key, spec.name)
                check = CheckSpec(
                    test["name"],
                    asset=tested.key,
                    description=spec.description or test.get("description") or None,
                    additional_deps=sorted({d.asset_key for d in spec.additional_deps} & in_graph),
                    # Otherwise all else that reads the source would wait for this dbt project.
                    blocking=spec.blocking and parent in specs,
                    metadata=spec.metadata,
                )
                yield unique_id, check
                break

    def _free_name(self, key: dg.AssetKey, wanted: str) -> str:
        """Two dbt projects may test one stream alike."""
        name, number = wanted, 1
        while dg.AssetCheckKey(key, name) in self._checks:
            name = f"{wanted}_{(number := number + 1)}"
        self._checks.add(dg.AssetCheckKey(key, name))
        return name


def _facts_of_source(translator: NodeTranslator, node: Node, note: str) -> dict[str, Any]:
    described = {"description": node["description"]} if node.get("description") else {}
    return {**translator.get_metadata(node), **described, WHY_UNLINKED: note}
