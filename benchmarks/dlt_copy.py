"""Copy a PostgreSQL database with dlt. Usage: dlt_copy.py sqlalchemy|pyarrow SOURCE WAREHOUSE"""

import os
import sys

os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"  # Before dlt reads its configuration.

import dlt
from dlt.sources.sql_database import sql_database

backend, source, warehouse = sys.argv[1:]
destination = dlt.destinations.postgres(warehouse)
pipeline = dlt.pipeline("copy", "pipelines", destination=destination, dataset_name="raw")
file_format = "csv" if backend == "pyarrow" else None
print(pipeline.run(sql_database(source, backend=backend), loader_file_format=file_format))
