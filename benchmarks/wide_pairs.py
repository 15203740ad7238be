"""Workloads that materialize one pair of very many streams, with Dagster's storage on disk.

As a program, this is one side. Usage: wide_pairs.py ours|by-hand PROJECT STREAMS
"""

import re
import sys
import time
from contextlib import contextmanager
from functools import partial

from benchmarks.measuring import Contest, Side, Workload, require, run
from tests.support.environment import CLI, REPOSITORY
from tests.support.project import Project

_STREAMS = 300
_COLUMNS = {"id": "integer", **{f"column_{number}": "string" for number in range(9)}}
_JOB = "tap_shop_to_target_files"


def _names(streams):
    return [f"stream_{number:04}" for number in range(streams)]


def _side(kind, folder, streams):
    project = Project(folder / f"{kind}-{streams}")
    project.source({name: {"rows": 1, "columns": _COLUMNS} for name in _names(streams)})
    run([CLI, "prepare"], project.root)
    return Side(
        [sys.executable, "-m", "benchmarks.wide_pairs", kind, project.root, str(streams)],
        REPOSITORY,
        partial(_check, streams),
        own_time=lambda output: float(re.search(r"checks, in ([\d.]+) seconds", output)[1]),
    )


def _check(streams, output):
    found = re.search(r"(\d+) materializations and (\d+) checks", output)
    require("the number of results", (int(found[1]), int(found[2])), (streams, streams))


@contextmanager
def _beside_by_hand(folder, scale):
    streams = _STREAMS * scale
    title = f"Materializing {streams:,} streams, beside assets written by hand that load nothing"
    ours, by_hand = (_side(kind, folder, streams) for kind in ("ours", "by-hand"))
    yield Contest(title, ours, by_hand, is_warm=True)


@contextmanager
def _beside_a_fifth(folder, scale):
    streams = _STREAMS * scale
    title = f"Materializing {streams:,} streams, beside a fifth as many"
    wide, narrow = (_side("ours", folder, count) for count in (streams, streams // 5))
    yield Contest(title, wide, narrow, is_warm=True)


WORKLOADS = [
    Workload("wide-pair", _beside_by_hand, goal=1),
    Workload("wide-growth", _beside_a_fifth, goal=0.143, rounds=1),  # Under seven times the cost.
]


def _by_hand(streams):
    import dagster as dg

    metadata = {"dagster/column_schema": dg.TableSchema.from_name_type_dict(_COLUMNS)}
    specs = [dg.AssetSpec(["raw", name], metadata=metadata) for name in _names(streams)]
    checks = [dg.AssetCheckSpec("columns_unchanged", asset=spec.key) for spec in specs]

    @dg.multi_asset(specs=specs, check_specs=checks, can_subset=True)
    def load():
        for spec in specs:
            yield dg.MaterializeResult(asset_key=spec.key, metadata={"rows": 1, **metadata})
            yield dg.AssetCheckResult(
                asset_key=spec.key, check_name="columns_unchanged", passed=True
            )

    return dg.Definitions(assets=[load], jobs=[dg.define_asset_job(_JOB)])


def main(kind, project, streams):
    import dagster as dg

    from meltano_dagster import build_meltano_definitions

    quiet = {"loggers": {"console": {"config": {"log_level": "WARNING"}}}}
    with dg.instance_for_test({"telemetry": {"enabled": False}}) as instance:
        started, used = time.perf_counter(), time.process_time()
        defs = build_meltano_definitions(project) if kind == "ours" else _by_hand(int(streams))
        result = defs.resolve_job_def(_JOB).execute_in_process(quiet, instance=instance)
        seconds, used = time.perf_counter() - started, time.process_time() - used
    print(
        f"{len(result.get_asset_materialization_events())} materializations and "
        f"{len(result.get_asset_check_evaluations())} checks, in {seconds:.3f} seconds "
        f"({used:.1f} of CPU)"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
