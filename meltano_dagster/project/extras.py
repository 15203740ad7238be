"""The extras that Meltano defines for each type of plugin."""

from __future__ import annotations

from collections.abc import Mapping

from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.setting import Kind, Setting

_LOG_PARSER = Setting("_log_parser", default="singer-sdk")

EXTRAS: Mapping[PluginType, tuple[Setting, ...]] = {
    PluginType.EXTRACTORS: (
        _LOG_PARSER,
        Setting("_catalog"),
        Setting("_state"),
        Setting("_load_schema", default="$MELTANO_EXTRACTOR_NAMESPACE"),
        Setting("_select", Kind.ARRAY, ["*.*"]),
        Setting("_metadata", Kind.OBJECT, {}, aliases=("metadata",), processor="nest_object"),
        Setting("_schema", Kind.OBJECT, {}, processor="nest_object"),
        Setting("_select_filter", Kind.ARRAY, []),
        Setting("_use_cached_catalog", Kind.BOOLEAN, False),
    ),
    PluginType.LOADERS: (_LOG_PARSER, Setting("_dialect", default="$MELTANO_LOADER_NAMESPACE")),
    PluginType.MAPPERS: (_LOG_PARSER,),
    PluginType.TRANSFORMS: (
        Setting("_package_name", default="$MELTANO_TRANSFORM_NAMESPACE"),
        Setting("_vars", Kind.OBJECT, {}),
    ),
    PluginType.FILES: (Setting("_update", Kind.OBJECT, {}, aliases=("update",)),),
}


def extra_keys(plugin_type: PluginType) -> list[str]:
    """The keys under which meltano.yml holds a type's extras."""
    keys = [setting.name[1:] for setting in EXTRAS.get(plugin_type, ())]
    return [*keys, "target_schema"] if plugin_type is PluginType.LOADERS else keys
