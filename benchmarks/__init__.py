"""Whole-process times and peak memory beside Meltano's. See docs/contributing/benchmarks.md."""
