"""Settings kept in the system database, which Meltano stores as pickles."""

from __future__ import annotations

import io
import json
from decimal import Decimal
from typing import Any

from meltano_dagster.errors import StorageError
from meltano_dagster.storage.database import SystemDatabase


class PluginSettings:
    """The values that `config set --store=db` has put in the table `plugin_settings`."""

    def __init__(self, database: SystemDatabase) -> None:
        self._database = database

    def read(self, namespace: str) -> dict[str, Any]:
        # The names come from the key's index. A scan would read all of our ledger's long rows.
        rows = self._database.query(
            "SELECT name, value FROM plugin_settings WHERE namespace = ? AND enabled "
            "AND name IN (SELECT name FROM plugin_settings WHERE namespace = ?)",
            namespace,
            namespace,
        )
        return {name: _unpickle(namespace, name, value) for name, value in rows}

    def write(self, namespace: str, name: str, value: Any) -> None:
        import pickle  # Few runs need it.

        # Through JSON, so that the pickle names no class that its reader would have to import.
        plain = value if isinstance(value, Decimal) else json.loads(json.dumps(value, default=str))
        with self._database.connect() as connection:
            connection.execute(
                "INSERT INTO plugin_settings (namespace, name, value, enabled) VALUES (?, ?, ?, ?) "
                "ON CONFLICT (name, namespace) "
                "DO UPDATE SET value = excluded.value, enabled = excluded.enabled",
                *(namespace, name, pickle.dumps(plain, protocol=4), True),
            )

    def remove(self, namespace: str, name: str | None = None) -> None:
        """Remove one setting, or without `name` all of the namespace's."""
        self._database.query(
            "DELETE FROM plugin_settings WHERE namespace = ? AND name = COALESCE(?, name)",
            *(namespace, name),
        )


def _unpickle(namespace: str, name: str, value: bytes | None) -> Any:
    import pickle

    class PlainDataUnpickler(pickle.Unpickler):
        """An unpickler that imports nothing, so a row of the database cannot run code."""

        def find_class(self, module: str, name: str) -> type[Decimal]:
            if (module, name) == ("decimal", "Decimal"):  # Meltano's settings of kind `decimal`.
                return Decimal
            raise pickle.UnpicklingError

    try:
        return None if value is None else PlainDataUnpickler(io.BytesIO(value)).load()
    except Exception:  # noqa: BLE001 - a damaged pickle can raise nearly anything
        raise StorageError(
            f"The setting '{name}' of '{namespace}' in the system database is not plain data.",
            "Unset it, or set it again.",
        ) from None
