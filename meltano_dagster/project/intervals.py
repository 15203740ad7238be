"""The intervals that a schedule may have."""

from __future__ import annotations

import re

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

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_FIELDS: tuple[tuple[range, tuple[str, ...]], ...] = (
    (range(60), ()),
    (range(24), ()),
    (range(1, 32), ("?", "l")),
    (range(1, 13), _MONTHS),
    (range(8), ("?", *_DAYS)),
)
_PART = re.compile(r"(?:\*|([\w?]+)(?:-(\w+))?)(?:/0*[1-9]\d*)?", re.ASCII)


def cron_of(interval: str | None) -> str | None:
    """The interval as a cron expression, or None for one that is only ever run by hand."""
    word = (interval or "@manual").strip().lower()
    return None if word in MANUAL else PRESETS.get(word, " ".join((interval or "").split()))


def is_cron(expression: str) -> bool:
    fields = expression.lower().split()
    return len(fields) == len(_FIELDS) and all(
        _is_part(part, numbers, names)
        for field, (numbers, names) in zip(fields, _FIELDS, strict=True)
        for part in field.split(",")
    )


def is_interval(interval: str | None) -> bool:
    cron = cron_of(interval)
    return cron is None or is_cron(cron)


def _is_part(part: str, numbers: range, names: tuple[str, ...]) -> bool:
    match = _PART.fullmatch(part)
    return match is not None and all(
        bound in names or (bound.isdigit() and int(bound) in numbers)
        for bound in filter(None, match.groups())
    )
