"""The assets of a pair: one for each stream."""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import dagster as dg

from meltano_dagster.load.request import ShardChoice
from meltano_dagster.load.subsets import dealer
from meltano_dagster.orchestration.attributes import retry_policy, with_cause
from meltano_dagster.orchestration.execution.io_manager import STATE_KEY
from meltano_dagster.orchestration.execution.results import column_check_spec
from meltano_dagster.orchestration.names import sanitized, unique
from meltano_dagster.orchestration.project import PairAsset, ProjectAssets, ProjectLike
from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator
from meltano_dagster.project.pairs import PlannedPair, pair_key, plan_pair
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.singer.catalog import Stream

Decorator = Callable[[Callable[..., Any]], dg.AssetsDefinition]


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
    project_assets = ProjectAssets.of(project, environment, translator)
    planned = project_assets.pairs.get(pair_key(extractor, loader)) or plan_pair(
        project_assets.project,
        project_assets.project.plugin(extractor, PluginType.EXTRACTORS),
        project_assets.project.plugin(loader, PluginType.LOADERS),
    )
    if mappings is not None:
        planned = replace(planned, mappings=tuple(mappings))
    return pair_decorator(whole_pair(project_assets, planned), name and sanitized(name))


def whole_pair(project_assets: ProjectAssets, planned: PlannedPair) -> PairAsset:
    known = project_assets.prepared_pair(planned.extractor, planned.loader)
    return PairAsset(project_assets, planned, known.streams if known else ())


def pair_in_shards(project_assets: ProjectAssets, planned: PlannedPair) -> list[PairAsset]:
    """Each shard as a step of its own, where every shard has an asset to be launched by."""
    whole, count = whole_pair(project_assets, planned), planned.extractor.annotations.shards
    known = project_assets.prepared_pair(planned.extractor, planned.loader)
    if count == 1 or not (known and known.can_subset):
        return [whole]
    shard_of = dealer(known.selected, known.roots, count)
    dealt: list[list[Stream]] = [[] for _ in range(count)]
    for stream in known.streams:
        dealt[shard_of(stream.id)].append(stream)
    if not all(dealt):
        return [whole]
    return [
        PairAsset(
            project_assets, planned, tuple(streams), ShardChoice(index, known.selected, known.roots)
        )
        for index, streams in enumerate(dealt)
    ]


def pair_decorator(asset: PairAsset, name: str | None) -> Decorator:
    project_assets, extractor, loader = (
        asset.project_assets,
        asset.planned.extractor,
        asset.planned.loader,
    )
    known = project_assets.prepared_pair(extractor, loader)
    specs = [
        project_assets.spec(extractor, loader, stream).merge_attributes(
            metadata=asset.metadata(stream)
        )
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
    if cause := problem or asset.project_assets.prepared.errors.get(planned.key):
        return with_cause("It could not be prepared", cause)
    if planned.mappings is None:
        return "The project does not say which mappings it needs: choose them in the launchpad."
    if not asset.streams and "discover" in planned.extractor.capabilities:
        return "Run `meltano-dagster prepare` to make each of its selected streams an asset."
    if planned.mappings:
        return f"On the way it goes through `{'`, then `'.join(planned.mappings)}`."
    return None


def multi_asset(
    specs: Collection[dg.AssetSpec],
    checks: Collection[dg.AssetCheckSpec],
    *,
    name: str | None,
    retry_policy: dg.RetryPolicy | None,
    description: str | None = None,
    can_subset: bool = True,
    io_manager_key: str | None = None,
    pool: str | None = None,
    op_tags: Mapping[str, Any] | None = None,
    backfill_policy: dg.BackfillPolicy | None = None,
    hooks: Set[dg.HookDefinition] | None = None,
) -> Decorator:
    """One step that makes many assets, whose keys may hold any character.

    Dagster's own `multi_asset` names each input and output after its key, and then refuses the
    name. Without an IO manager, the assets have no value for another to take as an input.
    """
    own = {spec.key: unique(*spec.key.path) for spec in specs}
    check_outputs = {check.get_python_identifier(): check for check in checks}
    read = {dep.asset_key for spec in specs for dep in spec.deps}
    read.update(check.asset_key for check in checks if check.asset_key not in own)
    # Its own assets too: if another lies between two of them, Dagster splits the step, and only
    # these inputs keep the parts in order.
    inputs = {unique("in", *key.path): key for key in sorted(read) if can_subset or key not in own}

    def output(spec: dg.AssetSpec) -> dg.Out:
        if io_manager_key is None:
            return dg.Out(dg.Nothing, is_required=False)
        return dg.Out(Any, is_required=False, io_manager_key=io_manager_key, metadata=spec.metadata)

    def decorate(function: Callable[..., Any]) -> dg.AssetsDefinition:
        op = dg.op(
            name=name,
            description=description,
            ins={each: dg.In(dg.Nothing) for each in inputs},
            out={
                **{own[spec.key]: output(spec) for spec in specs},
                **{each: dg.Out(dg.Nothing, is_required=False) for each in check_outputs},
            },
            retry_policy=retry_policy,
            pool=pool,
            tags=op_tags,
        )(function)
        return dg.AssetsDefinition(
            node_def=op,
            specs=list(specs),
            keys_by_input_name=inputs,
            keys_by_output_name={each: key for key, each in own.items()},
            check_specs_by_output_name=check_outputs,
            can_subset=can_subset,
            backfill_policy=backfill_policy,
            hook_defs=hooks,
        )

    return decorate
