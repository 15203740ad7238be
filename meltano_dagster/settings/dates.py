"""Dates as people write them, such as `1 month ago`."""

from __future__ import annotations

import datetime as dt
import re

_ISO_8601 = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d:\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)?")
_DAY_AND_MONTH = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-](?:\d{4}|\d\d)\b")
_LONGEST_DATE = 100


def parse_date(text: str) -> str:
    """Return ISO 8601. What already is, and what is no date at all, comes back as it was."""
    date = text.strip()
    if _ISO_8601.fullmatch(date):
        return date
    if not date or len(date) > _LONGEST_DATE:
        return text
    if match := _DAY_AND_MONTH.match(date):
        first, second = int(match[1]), int(match[2])
        if first != second and max(first, second) <= 12:
            raise ValueError(
                "written YYYY-MM-DD, since its day and month could be either way round"
            )

    import dateparser  # Slower to import than a whole run takes.

    parsed = dateparser.parse(date, settings={"RELATIVE_BASE": dt.datetime.now(dt.timezone.utc)})
    return parsed.isoformat() if parsed else text
