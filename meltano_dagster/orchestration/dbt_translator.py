"""From a dbt node to the spec of its asset."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator, DagsterDbtTranslatorSettings

from meltano_dagster.dbt.manifest import Node
from meltano_dagster.dbt.project_files import packages_directory, project_name
from meltano_dagster.errors import Location
from meltano_dagster.orchestration.attributes import (
    automation_condition,
    code_reference,
    owners_and_tags,
)
from meltano_dagster.orchestration.translator import group_name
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
