"""Settings of the garbage collector for the Python programs that the tests start.

Dagster, dbt, Meltano and the Singer SDK spend a quarter of a short command on searching their own
modules for garbage, most of it at exit. Nothing else about them changes.
"""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
