"""The tokens that plugins have rotated, kept encrypted in the ledger.

A token is filed under, and encrypted with, what the user gave in its place: its *origin*. So the
ledger alone reveals neither, and a token stops being found when the user gives another.
"""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import StorageError
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.storage.connection import now
from meltano_dagster.storage.ledger import Ledger, Topic

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

_ITERATIONS = 100_000  # An origin may be a password, which must stay slow to guess.


class _Entry(Struct):
    value: str
    """Encrypted."""
    plugin: str
    time: str
    """Text, as msgspec would write a `Z` that Python 3.10 cannot read in earlier releases."""


class _Record(Struct):
    salt: str
    settings: dict[str, dict[str, _Entry]] = {}
    """By the setting's name, and then by the token's ID."""


class _Steady(Struct):
    """That it is there is all that it says."""


_TOPIC = Topic("tokens", 1, _Record)
_STEADY = Topic("steady-tokens", 1, _Steady)


class KeptToken(Confidential, frozen=True):
    """The value that a plugin last wrote for a setting."""

    value: Any
    plugin: str
    time: datetime


class Tokens(Struct, frozen=True):
    """The kept tokens of one program, such as `tap-xero`, whichever plugins run it."""

    ledger: Ledger
    program: str
    origin_of: Callable[[str], str]
    """Gives the origin of a setting, by its name."""

    def read(self) -> dict[str, KeptToken]:
        """Return, by setting, the tokens that follow from the origins of this plugin."""
        record = self.ledger.read_if_reachable(_TOPIC, self.program)
        if record is None:
            return {}
        kept = {}
        for name, entries in record.settings.items():
            token_id, cipher = _derive(record.salt, name, self.origin_of(name))
            if entry := entries.get(token_id):
                value = _decrypt(cipher, name, entry.value)
                kept[name] = KeptToken(value, entry.plugin, datetime.fromisoformat(entry.time))
        return kept

    def keep(self, name: str, value: Any, plugin: str) -> None:
        def add(record: _Record | None) -> _Record:
            record = record or _Record(salt=os.urandom(16).hex())
            token_id, cipher = _derive(record.salt, name, self.origin_of(name))
            record.settings.setdefault(name, {})[token_id] = _Entry(
                value=cipher.encrypt(dump_json(value).encode()).decode(),
                plugin=plugin,
                time=now().isoformat(timespec="seconds"),
            )
            return record

        self.ledger.update(_TOPIC, self.program, add)

    def forget(self, is_meant: Callable[[str], bool], *, must_reach: bool) -> None:
        """Remove the tokens of the settings whose names `is_meant` picks."""

        def remove(record: _Record | None) -> _Record | None:
            if record is None:
                return None
            for name in filter(is_meant, record.settings):
                token_id, _ = _derive(record.salt, name, self.origin_of(name))
                record.settings[name].pop(token_id, None)
            left = {name: entries for name, entries in record.settings.items() if entries}
            return _Record(record.salt, left) if left else None

        read = self.ledger.read if must_reach else self.ledger.read_if_reachable
        if read(_TOPIC, self.program):  # Otherwise there may be no database to change.
            self.ledger.update(_TOPIC, self.program, remove)

    def is_known_to_be_steady(self) -> bool:
        """Whether the program has been seen to sync without replacing its refresh token."""
        return self.ledger.read(_STEADY, self.program) is not None

    def note_as_steady(self) -> None:
        self.ledger.update(_STEADY, self.program, lambda _: _Steady())


@lru_cache(maxsize=64)
def _derive(salt: str, name: str, origin: str) -> tuple[str, Fernet]:
    """The ID and the cipher of the tokens that follow from an origin."""
    from cryptography.fernet import Fernet  # Slow to import.

    secret = dump_json([name, origin]).encode()
    digest = hashlib.pbkdf2_hmac("sha512", secret, salt.encode(), _ITERATIONS)
    return digest[32:].hex(), Fernet(base64.urlsafe_b64encode(digest[:32]))


def _decrypt(cipher: Fernet, name: str, text: str) -> Any:
    from cryptography.fernet import InvalidToken

    try:
        return parse_json(cipher.decrypt(text))
    except InvalidToken:
        raise StorageError(
            f"The rotated token that is kept for '{name}' is damaged.",
            f"Remove it with `config unset PLUGIN {name} --store=db`.",
        ) from None
