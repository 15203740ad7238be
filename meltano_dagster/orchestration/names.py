"""Names that Dagster accepts, for things that Meltano lets users call anything."""

from __future__ import annotations

import hashlib
import keyword
import re
import unicodedata

_RESERVED = frozenset(
    {
        *("context", "conf", "config", "meta", "arg_dict", "input_arg_dict", "output_arg_dict"),
        *("dict", "int", "str", "float", "bool", "input", "output", "type", *keyword.kwlist),
    }
)


def sanitized(text: str) -> str:
    """The nearest name that Dagster takes for a job or an op. Two texts may give the same."""
    unaccented = "".join(
        char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char)
    )
    name = re.sub(r"\W", "_", unaccented, flags=re.ASCII)
    # Dagster keeps names that start with two underscores for its own jobs.
    return f"meltano_{name}" if name in _RESERVED or name.startswith("__") or not name else name


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:8]


def unique(*parts: str) -> str:
    """A name that depends on these parts alone, and that no other parts give."""
    return f"{sanitized('_'.join(parts))}_{digest(*parts)}"


class Names:
    """The one namespace of jobs, ops, schedules and sensors. The first to ask has a plain name."""

    def __init__(self, prefix: str | None) -> None:
        self._prefix = f"{prefix}_" if prefix else ""
        self._taken: set[str] = set()

    def reserve(self, kind: str, original: str) -> str:
        name = sanitized(self._prefix + original)
        if name in self._taken:
            name = unique(self._prefix + original, kind)
        self._taken.add(name)
        return name
