"""The direct copy: the plugins load a sample of a large table, and we move the bulk."""
