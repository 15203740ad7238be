"""The guards of a load. Each gives refusals, from plain values."""
