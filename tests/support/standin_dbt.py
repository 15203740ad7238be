"""A quick stand-in for dbt, whose manifest is the JSON in models/manifest.yml.

It builds every node, whatever is selected. With HOLD, it waits as the stand-in plugins do.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

arguments = sys.argv[1:]
if "--project-dir" in arguments:
    os.chdir(arguments[arguments.index("--project-dir") + 1])
target, manifest = Path(os.environ.get("DBT_TARGET_PATH", "target")), Path("models/manifest.yml")
Path("variables.json").write_text(json.dumps(dict(os.environ)))

if arguments[0] in ("clean", "deps"):
    shutil.rmtree("dbt_packages", ignore_errors=True)
if arguments[0] == "deps":
    Path("dbt_packages/utils").mkdir(parents=True)
if arguments[0] == "parse" and not manifest.exists():
    sys.exit("There is no project.")
if arguments[0] == "parse":
    shutil.copy(manifest, target / "manifest.json")
if arguments[0] in ("build", "run", "run-operation") and (hold := os.environ.get("HOLD")):
    Path(f"{hold}.{os.getpid()}").touch()
    while not Path(hold).exists():
        time.sleep(0.02)
if arguments[0] in ("build", "run") and manifest.exists():
    results = [
        {"unique_id": unique_id, "status": "pass" if unique_id.startswith("test") else "success"}
        for unique_id in json.loads(manifest.read_text())["nodes"]
    ]
    target.mkdir(exist_ok=True)
    (target / "run_results.json").write_text(json.dumps({"metadata": {}, "results": results}))
