"""dbt's manifests as asset specs and checks, with each source joined to the assets that fill it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from graphlib import TopologicalSorter
from itertools import chain, count, product
from pathlib import Path
from typing import Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator, DagsterDbtTranslatorSettings, DbtProject

from meltano_dagster.dbt.commands import dbt_plugins
from meltano_dagster.dbt.manifest import (
    Node,
    declared_on,
    has_asset_key,
    has_freshness,
    is_built,
    is_enabled_test,
    parents_of,
    runnable_nodes,
    upstream_of,
)
from meltano_dagster.dbt.prepare import PreparedDbt
from meltano_dagster.dbt.project import packages_directory, project_name
from meltano_dagster.dbt.results import MANIFEST
from meltano_dagster.dbt.sources import built_sources
from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.files import read_json
from meltano_dagster.orchestration.attributes import (
    annotated_deps,
    automation_condition,
    code_reference,
    freshness_policy,
    owners_and_tags,
    report_fault,
    with_cause,
)
from meltano_dagster.orchestration.definitions.dbt_partitions import partitions_of_model
from meltano_dagster.orchestration.definitions.dbt_translator import stream_assets
from meltano_dagster.orchestration.execution.results import COLUMNS_CHECK, VERIFY_CHECK
from meltano_dagster.orchestration.internals import DBT_TRANSLATOR_KEY, CheckSpec
from meltano_dagster.orchestration.project import DbtGraph, ProjectAssets
from meltano_dagster.orchestration.translator import group_name
from meltano_dagster.project.plugin import Plugin

WHY_UNLINKED = "meltano/why_unlinked"
FRESHNESS_CHECK = "source_freshness"
_KIND = "dagster/kind/"


def dbt_graphs(project_assets: ProjectAssets) -> dict[str, DbtGraph]:
    """The graph of each plugin whose dbt project has been parsed, by the plugin's name."""
    by_directory: dict[str, list[Plugin]] = defaultdict(list)
    for plugin in dbt_plugins(project_assets.project.plugins):
        if not plugin.problem and (prepared := project_assets.prepared.dbt.get(plugin.name)):
            by_directory[prepared.project_directory].append(plugin)
    if not by_directory:
        return {}
    registry, graphs = _Registry(project_assets), dict[str, DbtGraph]()

    @contextmanager
    def trying(plugins: Sequence[Plugin]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001  (`meta.dagster` may hold anything at all.)
            message = f"The models of the {plugins[0]} cannot be made assets: {error}"
            report_fault(message, plugins[0].location)
            graphs.update((each.name, DbtGraph(plugins[0], error=message)) for each in plugins)

    # Every project's keys come first, since a source of one may be a table of another.
    projects: list[_GraphBuilder] = []
    for plugins in by_directory.values():
        with trying(plugins):
            projects.append(_GraphBuilder(registry, plugins))
    builders = built_sources({project: project.manifest for project in projects})
    for (project, source), (other, node) in builders.items():
        project.keys[source] += other.keys[node]
    for project in projects:
        with trying(project.plugins):
            graphs |= project.graphs()
    return graphs


class _Registry:
    """What a Meltano project's dbt projects share: its streams, and the keys that are taken."""

    def __init__(self, project_assets: ProjectAssets) -> None:
        self.project_assets = project_assets
        self.unlinked: dict[dg.AssetKey, Mapping[str, Any]] = {}
        self.streams = stream_assets(project_assets)
        self.columns = {
            spec.key: [column.name for column in stream.columns]
            for spec, stream in self.streams.values()
        }
        self.windows = {
            spec.key: {spec.partitions_def}
            for spec, _ in self.streams.values()
            if spec.partitions_def
        }
        pairs = project_assets.pairs.values()
        self.taken = {key for p in pairs for key in project_assets.keys(p.extractor, p.loader)}
        self._checks = set(product(self.taken, [COLUMNS_CHECK, VERIFY_CHECK]))

    def free_check_name(self, key: dg.AssetKey, wanted: str) -> str:
        """Reserve a name for a check, numbered if two dbt projects test one stream alike."""
        names = chain([wanted], (f"{wanted}_{number}" for number in count(2)))
        name = next(name for name in names if (key, name) not in self._checks)
        self._checks.add((key, name))
        return name


class _FinalKeys(DagsterDbtTranslator):
    """The translator in each spec's metadata, from which dagster-dbt's helpers take keys."""

    def __init__(self, keys: Mapping[str, Sequence[dg.AssetKey]]) -> None:
        super().__init__(DagsterDbtTranslatorSettings(enable_source_metadata=False))
        self._keys = keys

    def get_asset_key(self, dbt_resource_props: Node) -> dg.AssetKey:
        known = self._keys.get(dbt_resource_props["unique_id"])
        return known[0] if known else super().get_asset_key(dbt_resource_props)


def _defaults_of(plugin: Plugin, assets: ProjectAssets) -> dg.AssetSpec:
    """What a plugin gives each of its models. The description goes before the model's own."""
    error, annotations = assets.prepared.errors.get(plugin.name), plugin.annotations
    heading = "This is the model as last prepared. Its dbt project has since failed"
    return dg.AssetSpec(
        "defaults",
        description=f"{with_cause(heading, error)}\n\n---\n\n" if error else "",
        automation_condition=automation_condition(plugin),
        freshness_policy=freshness_policy(annotations),
        **owners_and_tags(annotations, plugin.location),
    )


class _GraphBuilder:
    """The maker of one dbt project's graphs. A node belongs to the first plugin to select it."""

    def __init__(self, registry: _Registry, plugins: Sequence[Plugin]) -> None:
        self._registry, self.plugins = registry, plugins
        self._assets = assets = registry.project_assets
        self.manifest = read_json(assets.workspace().dbt_directory(plugins[0].name) / MANIFEST)
        self._nodes = runnable_nodes(self.manifest)
        self._directory = Path(assets.project.root, self._prepared().project_directory).resolve()
        self._own_package = project_name(self._directory)
        self._translator = assets.dbt_translator or _FinalKeys({})
        self._defaults = {plugin.name: _defaults_of(plugin, assets) for plugin in plugins}
        self._owners: dict[str, Plugin] = {}
        for plugin in reversed(plugins):
            selected = self._prepared(plugin).selected
            chosen = self._nodes if selected is None else self._nodes.keys() & selected
            self._owners |= dict.fromkeys(chosen, plugin)

        self._by_key: dict[dg.AssetKey, str] = {}
        for node in sorted(filter(is_built, self._nodes.values()), key=self._key_order):
            prefixes = [[], [plugins[0].name], [plugins[0].name, node["package_name"]]]
            self._by_key[self._free_key(node, prefixes, registry.taken)] = node["unique_id"]
        registry.taken.update(self._by_key)
        self.keys = {unique_id: [key] for key, unique_id in self._by_key.items()}
        for source in self.manifest["sources"]:
            streams = filter(None, map(registry.streams.get, self._prepared().streams_of(source)))
            self.keys[source] = [spec.key for spec, _ in streams]
        self._final_keys = _FinalKeys(self.keys)

    def graphs(self) -> dict[str, DbtGraph]:
        for unique_id, source in self.manifest["sources"].items():
            if not self.keys[unique_id]:
                self.keys[unique_id] = [self._unlinked_key(source)]
        specs = self._specs()
        # Dagster validates owners and the like only here.
        dg.AssetsDefinition(
            specs=[s.replace_attributes(partitions_def=None) for s in specs.values()]
        )
        checks = dict(self._checks(specs))
        return {
            plugin.name: DbtGraph(
                plugin,
                self.manifest,
                self.keys,
                specs,
                checks,
                own={unique_id for unique_id, owner in self._owners.items() if owner is plugin},
                plans=self._prepared(plugin).plans,
                stream_columns=self._registry.columns,
            )
            for plugin in self.plugins
        }

    def _prepared(self, plugin: Plugin | None = None) -> PreparedDbt:
        return self._assets.prepared.dbt[(plugin or self.plugins[0]).name]

    def _translated(self, unique_id: str) -> dg.AssetSpec:
        return self._translator.get_asset_spec(self.manifest, unique_id, self._dbt_project)

    @cached_property
    def _dbt_project(self) -> DbtProject | None:
        needed = self._translator.settings.enable_code_references
        return DbtProject(self._directory) if needed else None

    def _key_order(self, node: Node) -> tuple[bool, bool, str]:
        """The order in which nodes ask for keys. Of two with one name, the first has it plain."""
        return not has_asset_key(node), node["package_name"] != self._own_package, node["unique_id"]

    def _free_key(
        self, node: Node, prefixes: list[list[str]], taken: Collection[dg.AssetKey]
    ) -> dg.AssetKey:
        key = self._translated(node["unique_id"]).key
        choices = [self._assets.prefixed(key.with_prefix(prefix)) for prefix in prefixes]
        for choice in [key] if has_asset_key(node) else choices:
            if choice not in self._by_key and choice not in taken:
                return choice
        raise ConfigurationError(
            f"{node['unique_id']} would have the key {key.to_user_string()} of another asset.",
            "Give it another with `meta: {dagster: {asset_key: [...]}}`.",
        )

    def _unlinked_key(self, source: Node) -> dg.AssetKey:
        """The key of a source that nothing fills. It gets no spec, so the user can define one."""
        if has_asset_key(source):
            return self._translated(source["unique_id"]).key
        key = self._free_key(source, [[], ["sources"]], ())
        if note := self._prepared().notes.get(source["unique_id"]):
            facts = {**self._translator.get_metadata(source), **self._code_reference(source)}
            described = {"description": source["description"]} if source.get("description") else {}
            self._registry.unlinked.setdefault(key, {**facts, **described, WHY_UNLINKED: note})
        return key

    def _specs(self) -> dict[str, dg.AssetSpec]:
        """Each selected model's spec, made after its parents', whose partitions it may take."""
        deps = {unique_id: self._deps(unique_id) for unique_id in self._by_key.values()}
        parents = {
            unique_id: {self._by_key.get(dep.asset_key, unique_id) for dep in each} - {unique_id}
            for unique_id, each in deps.items()
        }
        specs, windows = {}, self._registry.windows
        for unique_id in TopologicalSorter(parents).static_order():
            above = {each for dep in deps[unique_id] for each in windows.get(dep.asset_key, ())}
            if plugin := self._owners.get(unique_id):
                is_root = all(self._owners.get(each) is not plugin for each in parents[unique_id])
                spec = self._spec(unique_id, plugin, deps[unique_id], above, is_root)
                specs[unique_id] = spec
                above = {spec.partitions_def} if spec.partitions_def else above
            windows[self.keys[unique_id][0]] = above
        return dict(sorted(specs.items()))

    def _deps(self, unique_id: str) -> list[dg.AssetDep]:
        """A model's dependencies: the translator's, with our keys in place of its own."""
        final: dict[dg.AssetKey, list[dg.AssetKey]] = defaultdict(list)
        for parent in upstream_of(self._nodes, unique_id):
            final[self._translated(parent).key] += self.keys[parent]
        spec = self._translated(unique_id)
        final.setdefault(spec.key, self.keys[unique_id])
        mappings = {
            key: dep.partition_mapping
            for dep in spec.deps
            for key in final.get(dep.asset_key, [dep.asset_key])
        }
        return [
            dg.AssetDep(
                key, partition_mapping=mappings[key], metadata=self._registry.unlinked.get(key)
            )
            for key in sorted(mappings)
        ]

    def _spec(
        self,
        unique_id: str,
        plugin: Plugin,
        deps: Sequence[dg.AssetDep],
        partitions_above: Collection[dg.PartitionsDefinition],
        is_root: bool,
    ) -> dg.AssetSpec:
        """A model's spec, in which annotations fill in what dbt and the translator leave open."""
        node, spec = self._nodes[unique_id], self._translated(unique_id)
        annotations, defaults = plugin.annotations, self._defaults[plugin.name]
        more = {*annotated_deps(annotations)} - {dep.asset_key for dep in deps} if is_root else ()
        tags = {**defaults.tags, **spec.tags}
        spec = spec.replace_attributes(
            key=self.keys[unique_id][0],
            deps=[*deps, *sorted(more)],
            description=f"{defaults.description}{spec.description or ''}" or None,
            group_name=group_name(spec.group_name or annotations.group or plugin.name),
            owners=spec.owners or defaults.owners,
            tags={key: value for key, value in tags.items() if not key.startswith(_KIND)},
            kinds={key.removeprefix(_KIND) for key in tags if key.startswith(_KIND)},
            automation_condition=spec.automation_condition or defaults.automation_condition,
            freshness_policy=spec.freshness_policy or defaults.freshness_policy,
            partitions_def=partitions_of_model(
                self.manifest, node, spec.partitions_def, partitions_above, plugin
            ),
        )
        translator = {DBT_TRANSLATOR_KEY: self._final_keys}
        return spec.merge_attributes(metadata={**self._code_reference(node), **translator})

    def _code_reference(self, node: Node) -> dict[str, Any]:
        package = node["package_name"]
        folder = self._directory if package == self._own_package else self._packages / package
        path = (folder / node["original_file_path"]).resolve()
        return code_reference(Location(path, 1)) if path.is_file() else {}

    @cached_property
    def _packages(self) -> Path:
        return packages_directory(self._directory)

    def _checks(
        self, specs: Mapping[str, dg.AssetSpec]
    ) -> Iterator[tuple[str, list[dg.AssetCheckSpec]]]:
        in_graph = {spec.key for spec in specs.values()}
        in_graph.update(dep.asset_key for spec in specs.values() for dep in spec.deps)
        for unique_id in sorted(self._owners):
            node = self._nodes[unique_id]
            if is_enabled_test(node):
                if checks := self._test_checks(node, specs, in_graph):
                    yield unique_id, checks
            elif (
                has_freshness(self.manifest, node) and self._translator.settings.enable_asset_checks
            ):
                yield unique_id, [self._freshness_check(node, key) for key in self.keys[unique_id]]

    def _test_checks(
        self, test: Any, specs: Collection[str], in_graph: set[dg.AssetKey]
    ) -> list[dg.AssetCheckSpec]:
        test["attached_node"] = declared_on(test)  # dagster-dbt goes by this.
        read = {key for parent in parents_of(test) for key in self.keys.get(parent, ())}
        for parent in parents_of(test):
            if parent not in specs and parent not in self.manifest["sources"]:
                continue
            spec = self._translator.get_asset_check_spec(
                self._translated(parent), self.manifest, test["unique_id"], self._dbt_project
            )
            if spec:
                return [
                    CheckSpec(
                        self._registry.free_check_name(key, spec.name),
                        asset=key,
                        description=spec.description or test.get("description") or None,
                        additional_deps=sorted(read & in_graph - {key}),
                        # Otherwise all else that reads the source would wait for this dbt project.
                        blocking=spec.blocking and parent in specs,
                        metadata=spec.metadata,
                        automation_condition=spec.automation_condition,
                    )
                    for key in self.keys[parent]
                ]
        return []

    def _freshness_check(self, source: Node, key: dg.AssetKey) -> dg.AssetCheckSpec:
        name = f"{source['source_name']}.{source['name']}"
        return CheckSpec(
            self._registry.free_check_name(key, FRESHNESS_CHECK),
            asset=key,
            description=f"Whether the dbt source `{name}` is as fresh as its `freshness` asks.",
        )
