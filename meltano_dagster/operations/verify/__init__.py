"""`verify`: a source compared with its destination, and what differs mended. Start at `run.py`."""
