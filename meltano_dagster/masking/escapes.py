"""Terminal escape sequences and control characters in what plugins print."""

from __future__ import annotations

import re

_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
_SEQUENCE = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]"
_ESCAPE = re.compile(rf"(\x1b\[[\d;]*m)|{_SEQUENCE}|{_CONTROL}")
_ORDINARY = bytes([*b"\t\n", *range(0x20, 0x7F)])


def plain(text: str) -> str:
    return text if _is_ordinary(text) else _ESCAPE.sub("", text)


def colours_only(text: str) -> str:
    """Keep the colours of a text, and drop the escapes that move the cursor or retitle a window."""
    return text if _is_ordinary(text) else _ESCAPE.sub(r"\1", text)


def _is_ordinary(text: str) -> bool:
    """Whether a text is printable ASCII. In a flood of log lines, the pattern is far slower."""
    return text.isascii() and not text.encode().translate(None, _ORDINARY)
