"""Load many pairs as a code server does. Usage: definitions.py ours|by-hand PROJECT PAIRS

Both sides give the same assets, checks and jobs, and print a digest of them.
"""

import hashlib
import importlib
import sys
import time
import warnings

import dagster as dg

import meltano_dagster

STREAMS = [f"stream_{number:02}" for number in range(50)]
COLUMNS = {"id": "integer", **{f"column_{number}": "string" for number in range(9)}}
LOADER = "target-files"


def extractors(pairs):
    return [f"tap-{number:04}" for number in range(pairs)]


def ours(project, _pairs):
    return meltano_dagster.build_meltano_definitions(project)


def by_hand(project, pairs):
    warnings.simplefilter("ignore", dg.BetaWarning)  # One for each code reference.
    assets = [_pair_by_hand(project, extractor) for extractor in extractors(pairs)]
    jobs = [
        dg.define_asset_job(
            asset.op.name.removeprefix("load_"), [asset], executor_def=dg.in_process_executor
        )
        for asset in assets
    ]
    return dg.Definitions(assets=assets, jobs=jobs)


def _pair_by_hand(project, extractor):
    source = dg.LocalFileCodeReference(file_path=f"{project}/meltano.yml", line_number=1)
    specs = [
        dg.AssetSpec(
            [LOADER, extractor, stream],
            description=f"The stream `{stream}`, loaded from `{extractor}` into `{LOADER}`.",
            group_name=extractor.replace("-", "_"),
            kinds={"meltano"},
            skippable=True,
            metadata={
                "dagster/column_schema": dg.TableSchema.from_name_type_dict(COLUMNS),
                "dagster/code_references": dg.CodeReferencesMetadataValue(code_references=[source]),
                "meltano/key_properties": "id",
                "meltano/pair": f"{extractor} {LOADER}",
            },
        )
        for stream in STREAMS
    ]

    @dg.multi_asset(
        name=f"load_{extractor}_to_{LOADER}".replace("-", "_"),
        specs=specs,
        check_specs=[dg.AssetCheckSpec("columns_unchanged", asset=spec.key) for spec in specs],
        can_subset=True,
    )
    def load(context):
        for key in context.selected_asset_keys:
            yield dg.MaterializeResult(asset_key=key)

    return load


def main(side, project, pairs):
    if side == "ours":  # Neither side's imports are timed.
        importlib.import_module("meltano_dagster.orchestration.definitions.build")
    started = time.perf_counter()
    repository = {"ours": ours, "by-hand": by_hand}[side](project, int(pairs)).get_repository_def()
    repository.load_all_definitions()
    seconds = time.perf_counter() - started

    jobs = sorted(
        (
            job.name,
            sorted(key.path for key in job.asset_layer.selected_asset_keys),
            len(job.asset_layer.asset_graph.asset_check_keys),
        )
        for job in repository.get_all_jobs()
    )
    graph = repository.asset_graph
    assets, checks = len(graph.get_all_asset_keys()), len(graph.asset_check_keys)
    digest = hashlib.sha256(repr(jobs).encode()).hexdigest()
    print(f"{assets} assets, {checks} checks, digest {digest}, {seconds:.3f} seconds")


if __name__ == "__main__":
    main(*sys.argv[1:])
