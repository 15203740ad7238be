"""Settings that save time in the Python programs that the tests start.

Dagster, dbt, Meltano and the Singer SDK spend a quarter of a short command on searching their own
modules for garbage, most of it at exit.
And the daemon of `dev` would have a test wait half a minute for each tick of a sensor.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)

if "dagster._daemon" in sys.orig_argv and (seconds := os.environ.get("SENSOR_TICK_SECONDS")):
    from dagster._core.remote_representation.external import RemoteSensor

    RemoteSensor.min_interval_seconds = int(seconds)
