"""A project as Dagster sees it: the asset of each stream, and the graph of each dbt project."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakSet

import dagster as dg
from msgspec import Struct, field

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.request import ShardChoice
from meltano_dagster.operations.prepared import Prepared, PreparedPair, read_prepared
from meltano_dagster.orchestration.attributes import report_fault
from meltano_dagster.orchestration.internals import ObjectMetadataValue, variable_of
from meltano_dagster.orchestration.translator import (
    DagsterMeltanoTranslator,
    MeltanoStreamData,
    default_key,
)
from meltano_dagster.project.pairs import PlannedPair, pair_key, plan_pairs
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Stream

if TYPE_CHECKING:
    from dagster_dbt import DagsterDbtTranslator

T = TypeVar("T")
ProjectLike = MeltanoProject | str | os.PathLike[str]

_LOADED: WeakSet[ProjectAssets] = WeakSet()


class ProjectAssets(Confidential, frozen=True, eq=False, dict=True, weakref=True):
    """One project's pairs and their assets, read from its files alone.

    Settings are resolved by each run, with that run's variables.
    """

    project: MeltanoProject
    environment: str | None = None
    translator: DagsterMeltanoTranslator = field(default_factory=DagsterMeltanoTranslator)
    prefix: str | None = None
    env_file: Path | None = None
    dbt_translator: DagsterDbtTranslator | None = None
    _specs: dict[tuple[str, str, str | None], dg.AssetSpec] = field(default_factory=dict)
    _keys: set[dg.AssetKey] = field(default_factory=set)

    @classmethod
    def of(
        cls,
        project: ProjectLike,
        environment: str | None = None,
        translator: DagsterMeltanoTranslator | None = None,
        prefix: str | None = None,
        dbt_translator: DagsterDbtTranslator | None = None,
    ) -> ProjectAssets:
        project, environment, prefix = _value(project), _value(environment), _value(prefix)
        loaded = project if isinstance(project, MeltanoProject) else MeltanoProject(project)
        translator = translator or DagsterMeltanoTranslator()
        assets = cls(loaded, environment, translator, prefix, dbt_translator=dbt_translator)
        _LOADED.add(assets)
        return assets

    def plugins_of_other_projects(self) -> set[str]:
        """The plugins that only other projects have, which their shared resource may name."""
        known = {plugin.name for other in list(_LOADED) for plugin in other.project.plugins}
        return known - {plugin.name for plugin in self.project.plugins}

    def workspace(self, environment: str | None = None) -> Workspace:
        return Workspace(self.project, environment or self.environment, env_file=self.env_file)

    @cached_property
    def environment_name(self) -> str | None:
        return self.workspace().environment_name

    @cached_property
    def prepared(self) -> Prepared:
        return read_prepared(self.workspace())

    @cached_property
    def pairs(self) -> Mapping[str, PlannedPair]:
        pairs = plan_pairs(self.project, self.prepared.with_state)
        return dict(sorted((planned.key, planned) for planned in pairs))

    def prepared_pair(self, extractor: Plugin, loader: Plugin) -> PreparedPair | None:
        """What `prepare` found of a pair, or None while it has no known streams."""
        known = self.prepared.pairs.get(pair_key(extractor.name, loader.name))
        # `@meltano_assets` may choose the loader that the project does not.
        known = known or self.prepared.unpaired.get(extractor.name)
        return known if known and known.streams else None

    def pair_asset(self, planned: PlannedPair) -> PairAsset:
        known = self.prepared_pair(planned.extractor, planned.loader)
        return PairAsset(self, planned, known.streams if known else ())

    def spec(self, extractor: Plugin, loader: Plugin, stream: Stream | None) -> dg.AssetSpec:
        """A stream's spec, or the whole pair's. The translator is asked only once."""
        identity = (extractor.name, loader.name, stream.id if stream else None)
        if identity not in self._specs:
            self._specs[identity] = self._new_spec(MeltanoStreamData(extractor, loader, stream))
        return self._specs[identity]

    def keys(self, extractor: Plugin, loader: Plugin) -> list[dg.AssetKey]:
        known = self.prepared_pair(extractor, loader)
        streams = known.streams if known else [None]
        return [self.spec(extractor, loader, stream).key for stream in streams]

    def prefixed(self, key: dg.AssetKey) -> dg.AssetKey:
        return key.with_prefix(self.prefix) if self.prefix else key

    def _new_spec(self, data: MeltanoStreamData) -> dg.AssetSpec:
        spec = self.translator.get_asset_spec(data)
        key = self.prefixed(spec.key)
        if key in self._keys:
            taken, key = key, self.prefixed(default_key(data))
            message = (
                f"The translator gives the key {taken.to_user_string()} to two assets, "
                f"so one stays {key.to_user_string()}."
            )
            report_fault(message, data.extractor.location, "Give each a key of its own.")
        self._keys.add(key)
        return spec if key == spec.key else spec.replace_attributes(key=key)


def _value(given: T) -> T | str:
    """An argument's value. A `dg.EnvVar` is read at once, as it decides what assets there are."""
    name = variable_of(given)
    if name is None:
        return given
    if name not in os.environ:
        hint = "Set it wherever Dagster loads these definitions."
        raise ConfigurationError(f"The variable {name} is not set.", hint)
    return os.environ[name]


_PAIR_METADATA = "meltano/pair"


class PairAsset(Struct, frozen=True, eq=False, dict=True):
    """The assets that one step loads: a pair's, or those of one of its shards.

    It has no `streams` while the pair is a single asset.
    """

    project_assets: ProjectAssets
    planned: PlannedPair
    streams: tuple[Stream, ...]
    shard: ShardChoice | None = None

    @property
    def prepared(self) -> PreparedPair | None:
        return self.project_assets.prepared_pair(self.planned.extractor, self.planned.loader)

    @property
    def can_subset(self) -> bool:
        return bool(self.prepared and self.prepared.can_subset)

    def specs(self) -> list[dg.AssetSpec]:
        """The translator's spec for each of `streams`, or the one for the whole pair."""
        extractor, loader = self.planned.extractor, self.planned.loader
        return [
            self.project_assets.spec(extractor, loader, each) for each in self.streams or [None]
        ]

    def subset(self, ids: Collection[str]) -> frozenset[str] | None:
        """What to ask the extractor for, to load these streams. None is all of them."""
        chosen, known = frozenset(ids), self.prepared
        can_ask = known and known.can_subset and chosen.isdisjoint(known.uncatalogued)
        return chosen if can_ask and len(chosen) < len(self.streams) else None

    def metadata(self, stream: Stream | None) -> dict[str, Any]:
        """An asset's metadata, which shows the pair in the UI and lets `of` find it in a step."""
        planned = self.planned
        words = [planned.extractor.name, *(planned.mappings or ()), planned.loader.name]
        return {_PAIR_METADATA: ObjectMetadataValue(" ".join(words), instance=(self, stream))}

    @staticmethod
    def of(metadata: Mapping[str, Any]) -> tuple[PairAsset, Stream | None]:
        value = metadata.get(_PAIR_METADATA)
        if not isinstance(value, ObjectMetadataValue):
            raise dg.DagsterInvariantViolationError(
                "This asset was not made by @meltano_assets or build_meltano_definitions."
            )
        return cast("tuple[PairAsset, Stream | None]", value.instance)


class DbtGraph(Struct, frozen=True, eq=False, dict=True):
    """A dbt project's assets and checks, by unique ID, as one of the plugins on it has them."""

    plugin: Plugin
    manifest: Mapping[str, Any] = field(default_factory=lambda: {"nodes": {}})
    keys: Mapping[str, Sequence[dg.AssetKey]] = field(default_factory=dict)
    """A node has one. A source has that of each asset that fills its table."""
    specs: Mapping[str, dg.AssetSpec] = field(default_factory=dict)
    checks: Mapping[str, Sequence[dg.AssetCheckSpec]] = field(default_factory=dict)
    """The checks of each test, and of each source whose freshness is checked."""
    own: Set[str] = frozenset()
    """The nodes that this plugin's steps run. Another plugin on the project may have the rest."""
    plans: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By command, the nodes that it runs."""
    stream_columns: Mapping[dg.AssetKey, Sequence[str]] = field(default_factory=dict)
    """The names of each stream's columns, at which a model's column lineage ends."""
    error: str | None = None
    """Why it has no assets, though dbt has parsed it."""

    def planned(self, command: str | None) -> tuple[list[dg.AssetKey], list[dg.AssetCheckKey]]:
        """What a command is expected to build and check: nothing, if only running it can tell."""
        nodes = self.plans.get(command or "", ())
        return (
            [self.specs[node].key for node in nodes if node in self.specs],
            [check.key for node in nodes for check in self.checks.get(node, ())],
        )
