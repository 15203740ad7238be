"""Materialize the prepared example through Dagster, and show what arrived. `make demo` runs it."""

import os
import subprocess
import sys
from pathlib import Path

import dagster as dg
import duckdb

from meltano_dagster import MeltanoProject
from meltano_dagster.operations.dev import CODE_LOCATION_MODULE, dagster_home
from meltano_dagster.runtime.workspace import Workspace

EXAMPLE = Path(__file__).resolve().parent


def main() -> None:
    workspace = Workspace(MeltanoProject(EXAMPLE))
    home = dagster_home(workspace)
    log = home / "demo.log"
    print("\nMaterializing every asset through Dagster...", flush=True)
    with log.open("w") as output:
        outcome = subprocess.run(
            [
                sys.executable,
                "-m",
                "dagster",
                "asset",
                "materialize",
                "-m",
                CODE_LOCATION_MODULE,
                "--select",
                "*",
            ],
            env={**os.environ, "DAGSTER_HOME": str(home), "MELTANO_PROJECT_ROOT": str(EXAMPLE)},
            cwd=home,
            stdout=output,
            stderr=output,
        )
    if outcome.returncode:
        sys.exit(f"{log.read_text()}\nThe run failed.")

    with dg.DagsterInstance.from_config(str(home)) as instance:
        print("\nRows sent in this run (only a file that has changed is sent again):")
        for key, event in sorted(
            instance.get_latest_materialization_events(instance.get_asset_keys()).items()
        ):
            metadata = event.asset_materialization.metadata if event else {}
            if rows := metadata.get("meltano/rows_sent"):
                print(f"  {key.to_user_string():<45}{rows.value:>4}")

    print("\nThe first rows of the final model, customer_revenue:")
    database = EXAMPLE / "output" / f"{workspace.environment_name}.duckdb"
    with duckdb.connect(database, read_only=True) as connection:
        connection.sql("select * from customer_revenue order by revenue desc limit 5").show(
            max_width=120
        )

    command = os.path.relpath(Path(sys.executable).with_name("meltano-dagster"))
    print("To see this run and the lineage in Dagster, at http://127.0.0.1:3000:\n")
    print(f"  {command} --cwd {os.path.relpath(EXAMPLE)} dev\n")


if __name__ == "__main__":
    main()
