"""A load, from its request through its plan to its committed state."""
