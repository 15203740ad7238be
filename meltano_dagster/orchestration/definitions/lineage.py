"""What each stream depends on: the assets that it names, and models that its job builds first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

import dagster as dg

from meltano_dagster.dbt.manifest import reachable
from meltano_dagster.orchestration.attributes import report_fault
from meltano_dagster.orchestration.project import PairAsset
from meltano_dagster.project.blocks import CommandBlock, Pair, valid_blocks
from meltano_dagster.project.pairs import pair_key
from meltano_dagster.project.project import MeltanoProject


class Lineage:
    """The dependencies among one project's streams and models, kept free of cycles."""

    def __init__(self, pairs: Sequence[PairAsset], models: Iterable[dg.AssetSpec]) -> None:
        self._pairs = {pair.planned.key: pair for pair in pairs}
        self._specs = {key: pair.specs() for key, pair in self._pairs.items()}
        self._owners = {spec.key: key for key, specs in self._specs.items() for spec in specs}
        specs = [*models, *(spec for specs in self._specs.values() for spec in specs)]
        self._parents = {s.key: {dep.asset_key for dep in s.deps} - {s.key} for s in specs}
        while self._break_a_cycle():
            pass

    def follow_jobs(
        self, project: MeltanoProject, built_by: Callable[[CommandBlock], Collection[dg.AssetKey]]
    ) -> None:
        """Put each pair after the models that a job builds before it, unless they read it."""
        for job in sorted(project.jobs):
            built: set[dg.AssetKey] = set()
            loaded: set[str] = set()
            for block in valid_blocks(project, job):
                if not isinstance(block, Pair):
                    built.update(built_by(block))
                elif (key := pair_key(block.extractor.name, block.loader.name)) not in loaded:
                    loaded.add(key)
                    if built and key in self._specs:
                        self._put_after([spec.key for spec in self._specs[key]], built)

    def applied(self, spec: dg.AssetSpec) -> dg.AssetSpec:
        """A stream's spec, with the dependencies that it has here."""
        parents, had = self._parents[spec.key], {dep.asset_key for dep in spec.deps}
        if parents == had:
            return spec
        # A stream can depend on itself only by its earlier partitions.
        kept = [
            dep
            for dep in spec.deps
            if dep.asset_key in parents or (dep.asset_key == spec.key and dep.partition_mapping)
        ]
        return spec.replace_attributes(deps=[*kept, *sorted(parents - had)])

    def _put_after(self, streams: Sequence[dg.AssetKey], models: set[dg.AssetKey]) -> None:
        children: dict[dg.AssetKey, set[dg.AssetKey]] = defaultdict(set)
        for key, parents in self._parents.items():
            for parent in parents:
                children[parent].add(key)
        earlier = models - reachable(children, streams)
        # The last models stand for their ancestors, which saves an edge for each and each stream.
        last = earlier - reachable(self._parents, earlier)
        for stream in streams:
            self._parents[stream] |= last

    def _break_a_cycle(self) -> bool:
        """Leave out one dependency of a cycle, if there is any, or Dagster would load nothing."""
        sorter: TopologicalSorter[Hashable] = TopologicalSorter()
        for key, parents in self._parents.items():
            sorter.add(self._node(key), *{self._node(each) for each in parents} - {self._node(key)})
        try:
            sorter.prepare()
        except CycleError as error:
            cycle = set(zip(error.args[1], error.args[1][1:], strict=False))
            for stream, owner in self._owners.items():
                for parent in sorted(self._parents[stream]):
                    if (self._node(parent), self._node(stream)) in cycle:
                        self._leave_out(parent, owner)
                        return True
        return False

    def _node(self, key: dg.AssetKey) -> Hashable:
        """An asset's place in the graph, which streams that can only run together share."""
        owner = self._owners.get(key)
        return key if owner is None or self._pairs[owner].can_subset else owner

    def _leave_out(self, parent: dg.AssetKey, owner: str) -> None:
        for spec in self._specs[owner]:
            self._parents[spec.key].discard(parent)
        extractor = self._pairs[owner].planned.extractor
        message = (
            f"The {extractor} cannot depend on {parent.to_user_string()}, which depends on it, "
            "so that is left out."
        )
        hint = "Take it out of `deps`, or give it only to other streams, under `streams`."
        report_fault(message, extractor.location, hint)
