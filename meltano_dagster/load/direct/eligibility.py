"""Which streams may be copied directly, as far as the project shows. It lists what is safe.

Each reason completes "It goes through the plugins, because ...".
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct, field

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
    fixed_settings: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Those that may have only these."""
    dialect: str = ""

    def unknown_setting(self, config: Mapping[str, Any]) -> str | None:
        for name, value in config.items():
            is_unset = value in (None, "", {}, [])
            is_known = name in self.free_settings or value in self.fixed_settings.get(name, ())
            if not (is_unset or is_known):
                return name
        return None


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
TAP = Package(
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
_LOADERS = (
    Package(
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
        "postgresql",
    ),
    Package(
        "target_duckdb",
        "target-duckdb",
        "0.8.0",
        {
            *("path", "filepath", "database", "dbname", "default_target_schema", "schema_mapping"),
            *("add_metadata_columns", "hard_delete", "batch_size_rows", "flush_all_streams"),
            *("validate_records", "primary_key_required", "temp_dir"),
        },
        {"delimiter": (",",), "quotechar": ('"',), "data_flattening_max_level": (0,)},
        "duckdb",
    ),
)
_MAPPER = Package(
    "meltano_map_transform",
    "meltano-map-transform",
    None,
    _OF_THE_SDK,
    {"flattening_enabled": _OFF},
)


class Eligibility(Struct, frozen=True):
    """What the project says of some streams. It has none if the extractor is another one."""

    reasons: Mapping[str, str | None] = field(default_factory=dict)
    """By ID, why each stream cannot be copied directly, or None if it may be."""
    dialect: str = ""
    """That of the destination, as `in_plugin/bulk/spelling.py` names it."""

    @property
    def candidates(self) -> list[str]:
        return [stream for stream, reason in self.reasons.items() if reason is None]


def eligibility_of(
    workspace: Workspace, pipeline: Pipeline, selection: Selection | None, streams: Sequence[Stream]
) -> Eligibility:
    if not (selection and selection.flag) or not _installed(workspace, pipeline.extractor, TAP):
        return Eligibility()
    loader = _loader_of(workspace, pipeline)
    reason = _why_not_the_pair(workspace, pipeline, loader)
    if reason or loader is None:
        return Eligibility({stream.id: reason for stream in streams})

    entries = {entry["tap_stream_id"]: entry for entry in selection.catalog["streams"]}
    names = (name for each in selection.chosen for name in pipeline.loaded_as(each.id))
    fillers = Counter(table for name in names for table in pipeline.tables_named(name))
    reasons = {}
    for stream in streams:
        reasons[stream.id] = _why_not_the_stream(pipeline, stream, entries[stream.id])
        if any(fillers[table] > 1 for table in pipeline.tables_named(stream.id)):
            reasons[stream.id] = "it shares its table with another stream"
    uses_copy = pipeline.loader.config().get("use_copy")
    return Eligibility(reasons, f"{loader.dialect}-copy" if uses_copy else loader.dialect)


def may_copy(workspace: Workspace, pipeline: Pipeline) -> bool:
    """Whether the pair's plugins and their settings allow a direct copy."""
    if not _installed(workspace, pipeline.extractor, TAP):
        return False
    return _why_not_the_pair(workspace, pipeline, _loader_of(workspace, pipeline)) is None


def _loader_of(workspace: Workspace, pipeline: Pipeline) -> Package | None:
    return next((each for each in _LOADERS if _installed(workspace, pipeline.loader, each)), None)


def _why_not_the_pair(
    workspace: Workspace, pipeline: Pipeline, loader: Package | None
) -> str | None:
    pair = pipeline.pair
    if not (pair.extractor.annotations.direct_copy and pair.loader.annotations.direct_copy):
        return "of the annotation `direct_copy: false`"
    if loader is None:
        return "the loader is neither MeltanoLabs' target-postgres nor target-duckdb"
    if pair.loader.annotations.look_seconds == 0:
        return "the loader has the annotation `look_seconds: 0`"
    config = pipeline.loader.config()
    if str(config.get("path", config.get("filepath"))).startswith(("md:", "motherduck:")):
        return "the destination is MotherDuck"
    packages = [TAP, *[_MAPPER] * len(pipeline.mappers), loader]
    for member, package in zip(pipeline.members, packages, strict=True):
        if not _is_as_published(_installed(workspace, member, package), package):
            known = " ".join(filter(None, [package.name.replace("_", "-"), package.release]))
            return f"the {member.plugin} is not {known} as it was published"
        if setting := package.unknown_setting(member.config()):
            return f"the {member.plugin} has the setting `{setting}`"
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


def _installed(workspace: Workspace, plugin: ResolvedPlugin, package: Package) -> Path | None:
    """The package's `.dist-info`, if it is its own program that the plugin runs."""
    if plugin.plugin.executable != package.executable:
        return None
    environment = environment_of(workspace, plugin.plugin)
    if environment is None:
        return None
    return next(environment.venv.glob(f"lib/*/site-packages/{package.name}-*.dist-info"), None)


def _is_as_published(installed: Path | None, package: Package) -> bool:
    """An installer notes the origin of what came from a repository or a folder, as a fork does."""
    if installed is None or (installed / "direct_url.json").exists():
        return False
    return package.release in (None, installed.stem.partition("-")[2])
