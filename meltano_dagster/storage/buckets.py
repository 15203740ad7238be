"""Files in S3, Google Cloud Storage and Azure Blob Storage, through fsspec."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.storage.connection import import_extra

Options = dict[str, Any]


def _s3_options(settings: Mapping[str, Any]) -> Options:
    key, secret = settings.get("aws_access_key_id"), settings.get("aws_secret_access_key")
    if bool(key) != bool(secret):
        raise ConfigurationError(
            "Only one of `state_backend.s3.aws_access_key_id` and `aws_secret_access_key` is set.",
            "Set both, or neither to use the host's AWS credentials.",
        )
    return {"key": key, "secret": secret, "endpoint_url": settings.get("endpoint_url")}


def _gcs_options(settings: Mapping[str, Any]) -> Options:
    path = settings.get("application_credentials_path") or settings.get("application_credentials")
    account = settings.get("application_credentials_json")
    if path and account:
        raise ConfigurationError(
            "Both `state_backend.gcs.application_credentials_path` and "
            "`application_credentials_json` are set.",
            "Keep one of them.",
        )
    if path and not Path(path).is_file():  # gcsfs would send the path to Google as a token.
        raise ConfigurationError("`state_backend.gcs.application_credentials_path` is not a file.")
    try:
        account = json.loads(account) if account and isinstance(account, str) else account
    except ValueError:
        raise ConfigurationError(
            "`state_backend.gcs.application_credentials_json` is not valid JSON."
        ) from None
    # Given no token, gcsfs would fall back to anonymous access.
    return {"token": account or path or "google_default"}


def _azure_options(settings: Mapping[str, Any]) -> Options:
    if url := settings.get("storage_account_url"):
        host = urlsplit(url).netloc or url
        return {"account_name": host.partition(".")[0], "account_host": host, "anon": False}
    if connection_string := settings.get("connection_string"):
        return {"connection_string": connection_string}
    raise ConfigurationError(
        "The Azure state backend has no account.",
        "Set `state_backend.azure.connection_string` or `storage_account_url`.",
    )


class _Service(NamedTuple):
    name: str  # Of Meltano's group of settings.
    module: str
    file_system: str
    options: Callable[[Mapping[str, Any]], Options]
    reserved: tuple[str, ...] = ()


SCHEMES = {
    "s3": _Service("s3", "s3fs", "S3FileSystem", _s3_options, ("?versionId=",)),
    "gs": _Service("gcs", "gcsfs", "GCSFileSystem", _gcs_options),
    "azure": _Service("azure", "adlfs", "AzureBlobFileSystem", _azure_options, ("?", "#")),
}

# An AWS secret may have a "/", at which a URL parser would end the host.
_URI = re.compile(
    r"(?P<scheme>\w+)://(?:(?P<key>[^:/@]*):(?P<secret>.*)@)?(?P<root>[\w.$-]+(?:/.*)?)"
)
_SECRET_SETTINGS = ("aws_secret_access_key", "connection_string", "application_credentials_json")


class BucketFiles:
    def __init__(self, uri: str, backend_settings: Mapping[str, Any]) -> None:
        match = _URI.fullmatch(uri)
        if not match:
            raise ConfigurationError(
                "`state_backend.uri` names no bucket.", "Write it as scheme://bucket/prefix."
            )
        scheme = match["scheme"].lower()
        service = SCHEMES[scheme]
        settings = {
            "aws_access_key_id": unquote(match["key"] or "") or None,
            "aws_secret_access_key": unquote(match["secret"] or "") or None,
            **{k: v for k, v in backend_settings.get(service.name, {}).items() if v},
        }
        self._root = match["root"].rstrip("/")
        self.label = f"{scheme}://{self._root}"
        self.reserved = service.reserved
        self._secrets = [str(settings[name]) for name in _SECRET_SETTINGS if settings.get(name)]
        options = service.options(settings)
        module = import_extra(
            service.module, package=service.module, purpose=f"The {scheme}:// state backend"
        )
        with self._explaining():
            self._fs = getattr(module, service.file_system)(
                **options, skip_instance_cache=True, use_listings_cache=False
            )

    def read(self, name: str) -> bytes | None:
        with self._explaining(absent_is_fine=True):
            return bytes(self._fs.cat_file(f"{self._root}/{name}"))
        return None

    def replace(self, name: str, content: bytes) -> None:
        with self._explaining():
            self._fs.pipe_file(f"{self._root}/{name}", content)

    def create(self, name: str, content: bytes) -> bool:
        with self._explaining():
            try:
                self._fs.pipe_file(f"{self._root}/{name}", content, mode="create")
            except OSError as error:
                # For services that only resemble S3, s3fs reports the clash as a plain OSError.
                if isinstance(error, FileExistsError) or self._fs.exists(f"{self._root}/{name}"):
                    return False
                raise
        return True

    def remove(self, name: str) -> None:
        with self._explaining(absent_is_fine=True):
            self._fs.rm_file(f"{self._root}/{name}")

    def names(self) -> list[str]:
        with self._explaining(absent_is_fine=True):
            return [path.removeprefix(f"{self._root}/") for path in self._fs.find(self._root)]
        return []

    @contextmanager
    def _explaining(self, *, absent_is_fine: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the three libraries share no base class
            reason = str(error) or type(error).__name__
            no_bucket = re.search(r"(bucket|container) does not exist", reason)
            if absent_is_fine and isinstance(error, FileNotFoundError) and not no_bucket:
                return
            for secret in self._secrets:
                reason = reason.replace(secret, "***")
            reason = re.sub(r"(://[^:/@\s]*):\S*@", r"\1:***@", reason)
            raise StorageError(f"The state backend {self.label} cannot be used: {reason}") from None
