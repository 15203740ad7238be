"""A Dagster deployment of the project in the working folder, by the public API of any release.

Usage: deployment.py STEP..., each `tick` or `materialize`. It prints what it saw as JSON. Dagster's
instance is in DAGSTER_HOME, and each sensor's cursor is kept there under its name.
"""

import json
import logging
import os
import re
import sys
import warnings
from pathlib import Path

import dagster as dg

import meltano_dagster

FROM_A_PLUGIN = re.compile(r"(tap|target|dbt|meltano-map)-[\w-]+: ")


def rows_of(materializations):
    counts = [(m.asset_key.path[-1], m.metadata.get("meltano/rows_sent")) for m in materializations]
    return sorted([name, count.value] for name, count in counts if count is not None)


def tick(defs, instance):
    [sensor] = [s for s in defs.sensors if s.name.startswith("outside_loads")]
    path = Path(os.environ["DAGSTER_HOME"], f"{sensor.name}.cursor")
    cursor = path.read_text() if path.exists() else None
    result = sensor.evaluate_tick(dg.build_sensor_context(instance, cursor, definitions=defs))
    path.write_text(result.cursor)
    for event in result.asset_events:
        instance.report_runless_asset_event(event)
    return rows_of(result.asset_events)


def materialize(defs, instance):
    job = defs.resolve_implicit_global_asset_job_def()
    result = job.execute_in_process(instance=instance)
    events = result.get_asset_materialization_events()
    logged = [
        e.user_message for e in instance.all_logs(result.run_id) if e.level >= logging.WARNING
    ]
    return {
        "rows": rows_of([event.materialization for event in events]),
        "alarms": [
            *(str(c.asset_check_key) for c in result.get_asset_check_evaluations() if not c.passed),
            *(text for text in logged if not FROM_A_PLUGIN.match(text)),
        ],
    }


def main(steps):
    with warnings.catch_warnings(record=True) as caught:
        defs = meltano_dagster.build_meltano_definitions(Path.cwd())
    graph = defs.resolve_asset_graph()
    with dg.DagsterInstance.get() as instance:
        seen = {
            "package": meltano_dagster.__file__,
            "warnings": [str(w.message) for w in caught if "Meltano" in w.category.__name__],
            "assets": sorted(key.to_user_string() for key in graph.get_all_asset_keys()),
            "automation": sorted(each.name for each in [*defs.sensors, *defs.schedules]),
            "steps": [globals()[step](defs, instance) for step in steps],
        }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1:])
