"""Which streams may be copied directly, as far as the project shows. It lists what is safe.

Each reason completes "It goes through the plugins, because ...".
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import CatalogEntry, Stream, columns_left_out, properties_of
from meltano_dagster.singer.rules import Pattern


class Package(Struct, frozen=True):
    """A plugin whose every setting we know the effect of."""

    name: str
    """As its `.dist-info` folder spells it."""
    executable: str
    release: str | None
    """The one that the differential test runs. With none, any will do."""
    free_settings: Collection[str]
    """Those that may have any value."""
    fixed_settings: Mapping[str, Sequence[Any]]
    """Those that may have only these."""

    def why_not(self, workspace: Workspace, member: ResolvedPlugin) -> str | None:
        """What is unknown about a plugin that should be this package."""
        if not self._is_installed(workspace, member):
            known = " ".join(filter(None, [self.name.replace("_", "-"), self.release]))
            return f"the {member.plugin} is not {known} as it was published"
        for name, value in member.config().items():
            is_unset = value in (None, "", {}, [])
            is_known = name in self.free_settings or value in self.fixed_settings.get(name, ())
            if not (is_unset or is_known):
                return f"the {member.plugin} has the setting `{name}`"
        return None

    def _is_installed(self, workspace: Workspace, member: ResolvedPlugin) -> bool:
        environment = environment_of(workspace, member.plugin)
        if environment is None or member.plugin.executable != self.executable:
            return False
        folder = f"lib/*/site-packages/{self.name}-{self.release or '*'}.dist-info"
        found = next(environment.venv.glob(folder), None)
        # An installer notes the origin of what came from a repository or a folder, as a fork does.
        return found is not None and not (found / "direct_url.json").exists()


_OFF = (False,)
# A stream that a map touches is ruled out by itself.
_OF_THE_SDK = (
    *("stream_maps", "stream_map_config", "faker_config"),
    *("flattening_max_depth", "flattening_max_key_length", "flattening_separator"),
)
_CONNECTION = (
    *("host", "port", "user", "password", "database", "sqlalchemy_url", "ssh_tunnel"),
    *("ssl_enable", "ssl_mode", "ssl_certificate_authority", "ssl_storage_directory"),
    *("ssl_client_certificate_enable", "ssl_client_certificate", "ssl_client_private_key"),
)
_TAP = Package(
    "meltanolabs_tap_postgres",
    "tap-postgres",
    "0.10.0",
    {
        *(*_OF_THE_SDK, *_CONNECTION),
        *("filter_schemas", "stream_options", "start_date", "default_replication_method"),
        *("replication_slot_name", "replication_max_run_seconds", "replication_idle_exit_seconds"),
        *("auto_bootstrap_log_based", "log_based_single_connection"),
    },
    {
        **dict.fromkeys(("dates_as_string", "json_as_object", "use_singer_decimal"), _OFF),
        **dict.fromkeys(("flattening_enabled", "emit_activate_version_messages"), _OFF),
    },
)
_TARGET_POSTGRES = Package(
    "meltanolabs_target_postgres",
    "target-postgres",
    "0.8.1",
    {
        *(*_OF_THE_SDK, *_CONNECTION),
        *("default_target_schema", "add_record_metadata", "use_copy", "batch_size_rows"),
        *("validate_records", "interpret_content_encoding", "sanitize_null_text_characters"),
        # The tap sends no ACTIVATE_VERSION, which is all that these are about.
        *("activate_version", "process_activate_version_messages", "hard_delete"),
    },
    {
        "dialect+driver": ("postgresql+psycopg", "postgresql+psycopg2"),
        "load_method": ("append-only", "upsert"),  # It merges by key under both.
        "flattening_enabled": _OFF,
    },
)
_TARGET_DUCKDB = Package(
    "target_duckdb",
    "target-duckdb",
    "0.8.0",
    {
        *("path", "filepath", "database", "dbname", "default_target_schema", "schema_mapping"),
        *("add_metadata_columns", "hard_delete", "batch_size_rows", "flush_all_streams"),
        *("validate_records", "primary_key_required", "temp_dir"),
    },
    {"delimiter": (",",), "quotechar": ('"',), "data_flattening_max_level": (0,)},
)
_LOADERS = {each.executable: each for each in (_TARGET_POSTGRES, _TARGET_DUCKDB)}
_MAPPER = Package(
    "meltano_map_transform",
    "meltano-map-transform",
    None,
    _OF_THE_SDK,
    {"flattening_enabled": _OFF},
)


def may_copy(workspace: Workspace, pipeline: Pipeline) -> bool:
    """Whether the pair's plugins and their settings allow a direct copy."""
    return _why_not_the_pair(workspace, pipeline) is None


def reasons_against(
    workspace: Workspace, pipeline: Pipeline, selection: Selection, streams: Sequence[Stream]
) -> dict[str, str]:
    """By ID, why each stream that cannot be copied directly cannot."""
    if reason := _why_not_the_pair(workspace, pipeline):
        return {stream.id: reason for stream in streams}
    names = (name for each in selection.chosen for name in pipeline.loaded_as(each.id))
    fillers = Counter(table for name in names for table in pipeline.tables_named(name))
    reasons = {}
    for stream in streams:
        if any(fillers[table] > 1 for table in pipeline.tables_named(stream.id)):
            reasons[stream.id] = "it shares its table with another stream"
        elif reason := _why_not_the_stream(pipeline, stream, selection.entries[stream.id]):
            reasons[stream.id] = reason
    return reasons


def dialect_of(pipeline: Pipeline) -> str:
    """That of the destination, as `in_plugin/bulk/spelling.py` names it."""
    if pipeline.pair.loader.executable == _TARGET_DUCKDB.executable:
        return "duckdb"
    return "postgresql-copy" if pipeline.loader.config().get("use_copy") else "postgresql"


def _why_not_the_pair(workspace: Workspace, pipeline: Pipeline) -> str | None:
    pair, config = pipeline.pair, pipeline.loader.config()
    if not (pair.extractor.annotations.direct_copy and pair.loader.annotations.direct_copy):
        return "of the annotation `direct_copy: false`"
    if pair.loader.executable not in _LOADERS:
        return "the loader is neither MeltanoLabs' target-postgres nor target-duckdb"
    if pair.loader.annotations.look_seconds == 0:
        return "the loader has the annotation `look_seconds: 0`"
    if str(config.get("path", config.get("filepath"))).startswith(("md:", "motherduck:")):
        return "the destination is MotherDuck"
    packages = [_TAP, *[_MAPPER] * len(pipeline.mappers), _LOADERS[pair.loader.executable]]
    for member, package in zip(pipeline.members, packages, strict=True):
        if reason := package.why_not(workspace, member):
            return reason
    return None


def _why_not_the_stream(pipeline: Pipeline, stream: Stream, entry: CatalogEntry) -> str | None:
    settings = pipeline.extractor.settings
    if any(maps.matching(stream.id) or maps.default.drops_stream for maps in pipeline.all_maps):
        return "a stream map touches it"
    if any(_matches(stream.id, pattern) for pattern in settings["_schema"] or ()):
        return "the extractor's `schema` overrides its columns"
    if not stream.key_properties:
        return "it has no key"
    # The tap leaves out the columns that its catalog deselects. We take any others out of records.
    sent = {name for name, _ in properties_of(entry.get("schema"))} - columns_left_out(entry).keys()
    patterns = map(Pattern.parse, settings["_select"] or ())
    excluded = [
        each.path for each in patterns if each.excludes and _matches(stream.id, each.stream)
    ]
    if any(len(path) > 1 or _matches(name, path[0]) for path in excluded for name in sent):
        return "`select` excludes something that the extractor sends all the same"
    return None


def _matches(name: str, pattern: Any) -> bool:
    return name == pattern or fnmatchcase(name, str(pattern))
