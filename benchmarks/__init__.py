"""Whole-process times and peak memory beside Meltano's. See docs/performance.md."""
