"""The assets of a pair: one for each stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from meltano_dagster.orchestration.attributes import retry_policy
from meltano_dagster.orchestration.column_check import column_check_spec
from meltano_dagster.orchestration.faults import with_cause
from meltano_dagster.orchestration.io_manager import STATE_KEY
from meltano_dagster.orchestration.multi_assets import Decorator, multi_asset
from meltano_dagster.orchestration.names import sanitized
from meltano_dagster.orchestration.pair_asset import PairAsset
from meltano_dagster.orchestration.scope import ProjectLike, Scope
from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.pairs import PlannedPair, pair_key, plan_pair
from meltano_dagster.runtime.stream_choice import ShardChoice
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.subsets import dealer


def meltano_assets(
    *,
    project: ProjectLike,
    extractor: str,
    loader: str,
    mappings: Sequence[str] | None = None,
    environment: str | None = None,
    translator: DagsterMeltanoTranslator | None = None,
    name: str | None = None,
) -> Decorator:
    """Define the assets of one pair around a function of your own.

    Args:
        project: A Meltano project, or its folder.
        extractor: The extractor's name.
        loader: The loader's name.
        mappings: The mappings between them. By default, those that the project's jobs use.
        environment: The Meltano environment. By default, the one that Meltano would choose.
        translator: Changes the assets' keys, groups and other attributes.
        name: The name of the op. By default, the function's.

    Example:
        >>> @meltano_assets(project="example", extractor="tap-spreadsheets", loader="target-duckdb")
        ... def shop(context: dg.AssetExecutionContext, meltano: MeltanoResource):
        ...     context.log.info("Before the load")
        ...     yield from meltano.run(context=context)
        >>> defs = dg.Definitions(
        ...     assets=[shop],
        ...     resources={"meltano": MeltanoResource(), "meltano_state": MeltanoStateIOManager()},
        ... )
    """
    scope = Scope.of(project, environment, translator)
    planned = scope.pairs.get(pair_key(extractor, loader)) or plan_pair(
        scope.project,
        scope.project.plugin(extractor, PluginType.EXTRACTORS),
        scope.project.plugin(loader, PluginType.LOADERS),
    )
    if mappings is not None:
        planned = replace(planned, mappings=tuple(mappings))
    return pair_decorator(whole_pair(scope, planned), name and sanitized(name))


def whole_pair(scope: Scope, planned: PlannedPair) -> PairAsset:
    known = scope.prepared_pair(planned.extractor, planned.loader)
    return PairAsset(scope, planned, known.streams if known else ())


def pair_in_shards(scope: Scope, planned: PlannedPair) -> list[PairAsset]:
    """Each shard as a step of its own, where every shard has an asset to be launched by."""
    whole, count = whole_pair(scope, planned), planned.extractor.annotations.shards
    known = scope.prepared_pair(planned.extractor, planned.loader)
    if count == 1 or not (known and known.can_subset):
        return [whole]
    shard_of = dealer(known.selected, known.heads, count)
    dealt: list[list[Stream]] = [[] for _ in range(count)]
    for stream in known.streams:
        dealt[shard_of(stream.id)].append(stream)
    if not all(dealt):
        return [whole]
    return [
        PairAsset(scope, planned, tuple(streams), ShardChoice(index, known.selected, known.heads))
        for index, streams in enumerate(dealt)
    ]


def pair_decorator(asset: PairAsset, name: str | None) -> Decorator:
    scope, extractor, loader = asset.scope, asset.planned.extractor, asset.planned.loader
    known = scope.prepared_pair(extractor, loader)
    specs = [
        scope.spec(extractor, loader, stream).merge_attributes(metadata=asset.metadata(stream))
        for stream in asset.streams or [None]
    ]
    if remark := _remark(asset):
        specs = [
            spec.replace_attributes(description=f"{spec.description or ''}\n\n{remark}")
            for spec in specs
        ]
    return multi_asset(
        specs,
        [column_check_spec(spec.key) for spec in specs] if asset.streams else [],
        name=name,
        retry_policy=retry_policy(extractor.annotations),
        can_subset=bool(known and known.can_subset),
        io_manager_key=STATE_KEY,
    )


def _remark(asset: PairAsset) -> str | None:
    """What a user should know before launching it."""
    planned = asset.planned
    problem = planned.extractor.problem or planned.loader.problem
    if cause := problem or asset.scope.prepared.errors.get(planned.key):
        return with_cause("It could not be prepared", cause)
    if planned.mappings is None:
        return "The project does not say which mappings it needs: choose them in the launchpad."
    if not asset.streams and "discover" in planned.extractor.capabilities:
        return "Run `meltano-dagster prepare` to make each of its selected streams an asset."
    if planned.mappings:
        return f"On the way it goes through `{'`, then `'.join(planned.mappings)}`."
    return None
