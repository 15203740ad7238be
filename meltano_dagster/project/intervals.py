"""The intervals that a schedule may have."""

from __future__ import annotations

from collections.abc import Callable

IsCron = Callable[[str], bool]
"""Dagster's judgement of a cron expression. It is passed in, since Dagster is slow to import."""

MANUAL = ("@once", "@manual", "@none")
PRESETS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
HINT = (
    f"Write five cron fields, such as '30 4 * * 1-5', or one of {', '.join([*PRESETS, *MANUAL])}."
)


def cron_of(interval: str | None) -> str | None:
    """The interval as a cron expression, or None for one that is only ever run by hand."""
    word = (interval or "@manual").strip().lower()
    return None if word in MANUAL else PRESETS.get(word, " ".join((interval or "").split()))


def is_interval(interval: str | None, is_cron: IsCron) -> bool:
    cron = cron_of(interval)
    return cron is None or cron in PRESETS.values() or is_cron(cron)
