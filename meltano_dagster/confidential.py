"""The base of records that may hold a secret."""

from __future__ import annotations

from msgspec import Struct


class Confidential(Struct, frozen=True):
    """A record whose repr shows no field, since a repr may end up in a log or a traceback."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"
