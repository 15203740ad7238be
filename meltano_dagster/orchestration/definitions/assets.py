"""The assets of a pair, one for each stream, and the decorator that makes them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from graphlib import TopologicalSorter
from typing import Any

import dagster as dg
from msgspec.structs import replace

from meltano_dagster.load.plan.shards import dealer
from meltano_dagster.load.request import ShardChoice
from meltano_dagster.orchestration import attributes
from meltano_dagster.orchestration.attributes import with_cause, without_beta_warnings
from meltano_dagster.orchestration.definitions.lineage import Lineage
from meltano_dagster.orchestration.execution.io_manager import STATE_KEY
from meltano_dagster.orchestration.execution.results import column_check_spec, verify_check_spec
from meltano_dagster.orchestration.internals import WideAssetsDefinition, output_name
from meltano_dagster.orchestration.names import sanitized, unique
from meltano_dagster.orchestration.project import PairAsset, ProjectAssets, ProjectLike
from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator, stream_attributes
from meltano_dagster.project.pairs import (
    no_loader,
    only_loader,
    pair_key,
    plan_pair,
    unmatched_globs,
)
from meltano_dagster.project.plugin import Plugin, PluginType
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
    prefix: str | None = None,
    name: str | None = None,
    partitions_def: dg.PartitionsDefinition[Any] | None = None,
    backfill_policy: dg.BackfillPolicy | None = None,
    pool: str | None = None,
    op_tags: Mapping[str, Any] | None = None,
    retry_policy: dg.RetryPolicy | None = None,
    hooks: Set[dg.HookDefinition] | None = None,
) -> Decorator:
    """Define the assets of one pair around a function of your own.

    Args:
        project: A Meltano project, or its folder.
        extractor: The extractor's name.
        loader: The loader's name.
        mappings: The mappings between them. By default, those that the project's jobs use.
        environment: The Meltano environment. By default, the one that Meltano would choose.
        translator: Changes the assets' keys, groups and other attributes.
        prefix: Goes before every asset key, as in `build_meltano_definitions`.
        name: The name of the op. By default, the function's.
        partitions_def: Partitions the assets. A run tells the extractor its window through the
            `backfill` annotation's settings, or through what you pass to `MeltanoResource.run`.
        backfill_policy: By default, one run loads a whole range of time windows.
        pool: The step's concurrency pool. By default, the `pool` annotation.
        op_tags: The step's tags, beside those of the `op_tags` annotation.
        retry_policy: By default, what the `retries` annotation says.
        hooks: Hooks on the step's success or failure.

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
    assets = ProjectAssets.of(project, environment, translator, prefix)
    planned = assets.pairs.get(pair_key(extractor, loader)) or plan_pair(
        assets.project,
        assets.project.plugin(extractor, PluginType.EXTRACTORS),
        assets.project.plugin(loader, PluginType.LOADERS),
    )
    if mappings is not None:
        planned = replace(planned, mappings=tuple(mappings))
    pair = assets.pair_asset(planned)
    with without_beta_warnings():
        report_unmatched_globs(pair)
        return pair_decorator(
            pair,
            Lineage([pair], []),
            name and sanitized(name),
            partitions_def,
            op_tags,
            backfill_policy=backfill_policy,
            pool=pool,
            retry_policy=retry_policy,
            hooks=hooks,
        )


def in_shards(whole: PairAsset) -> list[PairAsset]:
    """The pair's steps: one for each shard, or else one that runs all the shards itself.

    A shard needs an asset to be launched by, and any may send a stream that the catalog lacks.
    """
    known, count = whole.prepared, whole.planned.extractor.annotations.shards
    if count == 1 or not (known and known.can_subset) or known.uncatalogued:
        return [whole]
    shard_of = dealer(known.selected, known.roots, count, known.seconds)
    dealt: list[list[Stream]] = [[] for _ in range(count)]
    for stream in known.streams:
        dealt[shard_of(stream.id)].append(stream)
    if not all(dealt) or partitions_of(whole):
        return [whole]
    dealt_by = (known.selected, known.roots, known.seconds)
    return [
        replace(whole, streams=tuple(streams), shard=ShardChoice(index, *dealt_by))
        for index, streams in enumerate(dealt)
    ]


def pair_decorator(
    pair: PairAsset,
    lineage: Lineage,
    name: str | None,
    partitions_def: dg.PartitionsDefinition[Any] | None = None,
    op_tags: Mapping[str, Any] | None = None,
    **given: Any,
) -> Decorator:
    """The decorator for a pair's step. Its arguments beat the translator and the annotations."""
    extractor, loader = pair.planned.extractor, pair.planned.loader
    options = attributes.step_options(extractor, loader)
    options["tags"] |= op_tags or {}
    options["retry_policy"] = attributes.retry_policy(extractor.annotations)
    if isinstance(partitions_def or partitions_of(pair), dg.TimeWindowPartitionsDefinition):
        options["backfill_policy"] = dg.BackfillPolicy.single_run()
    options |= {option: value for option, value in given.items() if value}
    pair, specs = _parents_first(pair, [lineage.applied(spec) for spec in pair.specs()])
    remark = _remark(pair)
    specs = [
        spec.replace_attributes(
            description="\n\n".join(filter(None, [spec.description, remark])),
            metadata={**spec.metadata, **pair.metadata(stream)},
            partitions_def=partitions_def or spec.partitions_def,
        )
        for spec, stream in zip(specs, pair.streams or [None], strict=True)
    ]
    checks = [column_check_spec(spec.key) for spec in specs] if pair.streams else []
    if pair.prepared and pair.prepared.can_verify:
        checks += [verify_check_spec(spec.key) for spec in specs]
    return multi_asset(
        specs, checks, name=name, can_subset=pair.can_subset, io_manager_key=STATE_KEY, **options
    )


def partitions_of(pair: PairAsset) -> dg.PartitionsDefinition[Any] | None:
    """The partitions of those of its streams that have any."""
    owners = {spec.partitions_def: spec.key for spec in pair.specs() if spec.partitions_def}
    if len(owners) > 1:
        one, other, *_ = (key.to_user_string() for key in owners.values())
        raise dg.DagsterInvalidDefinitionError(
            f"The translator partitions {one} and {other} differently, but a run gives their "
            "extractor one window. Give them the same partitions_def, or move one to an extractor "
            "that inherits from theirs."
        )
    return next(iter(owners), None)


def _parents_first(
    pair: PairAsset, specs: list[dg.AssetSpec]
) -> tuple[PairAsset, list[dg.AssetSpec]]:
    """The pair and its specs with each stream after its parents, as Dagster wants its results."""
    numbers = {spec.key: number for number, spec in enumerate(specs)}
    earlier = {
        number: {numbers.get(dep.asset_key, number) for dep in spec.deps} - {number}
        for number, spec in enumerate(specs)
    }
    if not any(earlier.values()):
        return pair, specs
    order = list(TopologicalSorter(earlier).static_order())
    return replace(pair, streams=tuple(pair.streams[n] for n in order)), [specs[n] for n in order]


def _remark(pair: PairAsset) -> str | None:
    """The end of each asset's description: what a user should know before launching it."""
    planned = pair.planned
    problem = planned.extractor.problem or planned.loader.problem
    if cause := problem or pair.project_assets.prepared.errors.get(planned.key):
        return with_cause("It could not be prepared", cause)
    if planned.mappings is None:
        return "The project does not say which mappings it needs: choose them in the launchpad."
    if not pair.streams and "discover" in planned.extractor.capabilities:
        return "Run `meltano-dagster prepare` to make each of its selected streams an asset."
    if planned.mappings:
        return f"On the way it goes through `{'`, then `'.join(planned.mappings)}`."
    return None


def report_unmatched_globs(pair: PairAsset) -> None:
    extractor = pair.planned.extractor
    ids = [
        *(stream.id for stream in pair.streams),
        *(pair.prepared.selected if pair.prepared else ()),
    ]
    for problem in unmatched_globs(extractor, ids):
        attributes.report(problem)


def unpaired_specs(assets: ProjectAssets, extractor: Plugin) -> Iterator[dg.AssetSpec]:
    """The streams of an extractor that has no loader: assets that cannot be materialized."""
    known = assets.prepared.unpaired.get(extractor.name)
    problem = no_loader(assets.project, extractor)
    description = f"{problem.message} {problem.hint}"
    if cause := extractor.problem or assets.prepared.errors.get(extractor.name):
        description += f"\n\n{with_cause('It could not be prepared', cause)}"
    # With one loader, they already have the keys that they would have with it.
    loader = only_loader(assets.project, assets.pairs.values())
    path = [loader.name, extractor.name] if loader else [extractor.name]
    for stream in (known and known.streams) or [None]:
        yield dg.AssetSpec(
            assets.prefixed(dg.AssetKey([*path, stream.id] if stream else path)),
            description=description,
            kinds={"meltano"},
            **stream_attributes(extractor, stream),
        )


def multi_asset(
    specs: Collection[dg.AssetSpec],
    checks: Collection[dg.AssetCheckSpec],
    *,
    can_subset: bool = True,
    io_manager_key: str | None = None,
    backfill_policy: dg.BackfillPolicy | None = None,
    hooks: Set[dg.HookDefinition] | None = None,
    **op_options: Any,
) -> Decorator:
    """One step that makes many assets, whose keys may hold any character.

    Dagster's own `multi_asset` names each input and output after its key, and then refuses the
    name. Without an IO manager, the assets have no value for another to take as an input.
    """
    own = {spec.key: unique(*spec.key.path) for spec in specs}
    check_outputs = {output_name(check): check for check in checks}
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
            ins={each: dg.In(dg.Nothing) for each in inputs},
            out={
                **{own[spec.key]: output(spec) for spec in specs},
                **{each: dg.Out(dg.Nothing, is_required=False) for each in check_outputs},
            },
            **op_options,
        )(function)
        return WideAssetsDefinition(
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
