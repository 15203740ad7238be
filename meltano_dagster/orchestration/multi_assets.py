"""One step that makes many assets, whose keys may hold any character.

Dagster's own `multi_asset` names each input and output after its key, and then refuses the name.
"""

from collections.abc import Callable, Collection
from typing import Any

import dagster as dg

from meltano_dagster.orchestration.names import unique

Decorator = Callable[[Callable[..., Any]], dg.AssetsDefinition]


def multi_asset(
    specs: Collection[dg.AssetSpec],
    checks: Collection[dg.AssetCheckSpec],
    *,
    name: str | None,
    retry_policy: dg.RetryPolicy | None,
    description: str | None = None,
    can_subset: bool = True,
    io_manager_key: str | None = None,
) -> Decorator:
    """Without an IO manager, the assets have no value for another to take as an input."""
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
        )(function)
        return dg.AssetsDefinition(
            node_def=op,
            specs=list(specs),
            keys_by_input_name=inputs,
            keys_by_output_name={each: key for key, each in own.items()},
            check_specs_by_output_name=check_outputs,
            can_subset=can_subset,
        )

    return decorate
