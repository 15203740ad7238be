"""What a `.pth` file runs as Python starts in a loader's environment."""

import importlib
import os
import traceback

from . import loopback

loopback.confine()
if name := os.environ.get("EMULATOR"):
    try:
        importlib.import_module(f".{name}_client", __package__)
    except Exception:  # noqa: BLE001  (Python would go on, with a client that is not redirected.)
        traceback.print_exc()
        os._exit(1)
