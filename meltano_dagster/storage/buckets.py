"""Files in S3, Google Cloud Storage and Azure Blob Storage.

Each is reached through its maker's own client, as in Meltano, so that the same settings and
variables lead to the same account.
"""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, StorageError
from meltano_dagster.masking.masker import Masker
from meltano_dagster.storage.connection import import_extra


class _Bucket(ABC):
    """One bucket, by whole keys. A missing file is no error, and a missing bucket is one."""

    SETTINGS: ClassVar[str]
    """The name of its group in `state_backend`."""

    @abstractmethod
    def __init__(self, name: str, settings: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    def put(self, key: str, content: bytes) -> None: ...

    @abstractmethod
    def put_if_absent(self, key: str, content: bytes) -> bool: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def keys(self, prefix: str) -> Iterable[str]: ...


class _S3(_Bucket):
    """A bucket in Amazon S3, or in a service that has its API."""

    SETTINGS = "s3"

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        key, secret = settings.get("aws_access_key_id"), settings.get("aws_secret_access_key")
        if bool(key) != bool(secret):
            raise ConfigurationError(
                "Only one of `state_backend.s3.aws_access_key_id` and `aws_secret_access_key` "
                "is set.",
                "Set both, or neither to use the host's AWS credentials.",
            )
        botocore = import_extra("botocore.session", package="botocore", purpose="An s3:// backend")
        self._name = name
        self._takes_conditions = True
        self._client = botocore.get_session().create_client(
            "s3",
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            endpoint_url=settings.get("endpoint_url"),
        )

    def get(self, key: str) -> bytes | None:
        with suppress(self._client.exceptions.NoSuchKey):
            return bytes(self._client.get_object(Bucket=self._name, Key=key)["Body"].read())
        return None

    def put(self, key: str, content: bytes) -> None:
        self._client.put_object(Bucket=self._name, Key=key, Body=content)

    def put_if_absent(self, key: str, content: bytes) -> bool:
        if self._takes_conditions:
            try:
                self._client.put_object(Bucket=self._name, Key=key, Body=content, IfNoneMatch="*")
                return True
            except self._client.exceptions.ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status in (409, 412):  # Another write is under way, or came first.
                    return False
                if status != 501 and error.response["Error"].get("Code") != "NotImplemented":
                    raise
            self._takes_conditions = False
        self.put(key, content)
        return True

    def delete(self, key: str) -> None:
        with suppress(self._client.exceptions.NoSuchKey):
            self._client.delete_object(Bucket=self._name, Key=key)

    def keys(self, prefix: str) -> Iterable[str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._name, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", ())]


class _Google(_Bucket):
    """A bucket in Google Cloud Storage."""

    SETTINGS = "gcs"

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        account = _google_account(settings)
        extra = {"package": "google-cloud-storage", "purpose": "A gs:// backend"}
        storage = import_extra("google.cloud.storage", **extra)
        self._errors = import_extra("google.api_core.exceptions", **extra)
        credentials = None
        if account and account.get("type") == "authorized_user":
            user = import_extra("google.oauth2.credentials", **extra).Credentials
            credentials = user.from_authorized_user_info(account)
        elif account is not None:
            service = import_extra("google.oauth2.service_account", **extra).Credentials
            credentials = service.from_service_account_info(account)
        self._client = storage.Client(project=None, credentials=credentials)
        self._bucket = self._client.bucket(name)
        self._exists = False

    def get(self, key: str) -> bytes | None:
        with self._absent_is_fine(key):
            return bytes(self._bucket.blob(key).download_as_bytes())
        return None

    def put(self, key: str, content: bytes) -> None:
        self._bucket.blob(key).upload_from_string(content, "application/json")

    def put_if_absent(self, key: str, content: bytes) -> bool:
        with suppress(self._errors.PreconditionFailed):
            self._bucket.blob(key).upload_from_string(content, if_generation_match=0)
            return True
        return False

    def delete(self, key: str) -> None:
        with self._absent_is_fine(key):
            self._bucket.blob(key).delete()

    def keys(self, prefix: str, limit: int | None = None) -> Iterable[str]:
        try:
            return [blob.name for blob in self._bucket.list_blobs(limit, prefix=prefix)]
        except self._errors.NotFound:
            raise LookupError("The specified bucket does not exist.") from None

    @contextmanager
    def _absent_is_fine(self, key: str) -> Iterator[None]:
        try:
            yield
        except self._errors.NotFound:
            # A missing bucket has the same status. Only one that exists could forbid a listing.
            if not self._exists:
                with suppress(self._errors.Forbidden):
                    self.keys(key, limit=1)
                self._exists = True


def _google_account(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    path = settings.get("application_credentials_path") or settings.get("application_credentials")
    account = settings.get("application_credentials_json")
    if path and account:
        raise ConfigurationError(
            "Both `state_backend.gcs.application_credentials_path` and "
            "`application_credentials_json` are set.",
            "Keep one of them.",
        )
    name = f"`state_backend.gcs.application_credentials_{'path' if path else 'json'}`"
    try:
        account = Path(path).read_bytes() if path else account
    except OSError:  # Its message would quote what may be the key itself.
        raise ConfigurationError(f"{name} is not a file that can be read.") from None
    with suppress(ValueError):
        account = json.loads(account) if isinstance(account, str | bytes) else account
    if account is None or isinstance(account, dict):
        return account
    raise ConfigurationError(f"{name} is not valid JSON.", "Give the key file that Google made.")


class _Azure(_Bucket):
    """A container in Azure Blob Storage."""

    SETTINGS = "azure"

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        url, connection = settings.get("storage_account_url"), settings.get("connection_string")
        if not (url or connection):
            raise ConfigurationError(
                "The Azure state backend has no account.",
                "Set `state_backend.azure.connection_string` or `storage_account_url`.",
            )
        extra = {"package": "azure-identity azure-storage-blob", "purpose": "An azure:// backend"}
        client = import_extra("azure.storage.blob", **extra).ContainerClient
        self._errors = import_extra("azure.core.exceptions", **extra)
        if url:
            credential = import_extra("azure.identity", **extra).DefaultAzureCredential()
            self._container = client(url, name, credential=credential)
        else:
            self._container = client.from_connection_string(connection, name)

    def get(self, key: str) -> bytes | None:
        with self._absent_is_fine():
            return bytes(self._container.download_blob(key).readall())
        return None

    def put(self, key: str, content: bytes) -> None:
        self._container.upload_blob(key, content, overwrite=True)

    def put_if_absent(self, key: str, content: bytes) -> bool:
        with suppress(self._errors.ResourceExistsError):
            self._container.upload_blob(key, content, overwrite=False)
            return True
        return False

    def delete(self, key: str) -> None:
        with self._absent_is_fine():
            self._container.delete_blob(key)

    def keys(self, prefix: str) -> Iterable[str]:
        return list(self._container.list_blob_names(name_starts_with=prefix))

    @contextmanager
    def _absent_is_fine(self) -> Iterator[None]:
        try:
            yield
        except self._errors.ResourceNotFoundError as error:
            if error.error_code != "BlobNotFound":
                raise


SCHEMES: Mapping[str, type[_Bucket]] = {"s3": _S3, "gs": _Google, "azure": _Azure}

# An AWS secret may have a "/", at which a URL parser would end the host.
_URI = re.compile(
    r"(?P<scheme>\w+)://(?:(?P<key>[^:/@]*):(?P<secret>.*)@)?(?P<bucket>[\w.$-]+)(?P<path>/.*)?"
)
_SECRET_SETTINGS = ("aws_secret_access_key", "connection_string", "application_credentials_json")


class BucketFiles:
    """The files under the prefix that an `s3://`, `gs://` or `azure://` URI names."""

    def __init__(self, uri: str, backend_settings: Mapping[str, Any]) -> None:
        match = _URI.fullmatch(uri)
        if not match:
            raise ConfigurationError(
                "`state_backend.uri` names no bucket.", "Write it as scheme://bucket/prefix."
            )
        scheme, path = match["scheme"].lower(), (match["path"] or "").strip("/")
        service = SCHEMES[scheme]
        settings = {
            "aws_access_key_id": unquote(match["key"] or "") or None,
            "aws_secret_access_key": unquote(match["secret"] or "") or None,
            **{k: v for k, v in backend_settings.get(service.SETTINGS, {}).items() if v},
        }
        self._prefix = f"{path}/" if path else ""
        self.label = f"{scheme}://{match['bucket']}/{path}".rstrip("/")
        self._secrets = [str(settings[name]) for name in _SECRET_SETTINGS if settings.get(name)]
        with self._explaining():
            self._bucket = service(match["bucket"], settings)

    def read(self, name: str) -> bytes | None:
        with self._explaining():
            return self._bucket.get(self._prefix + name)

    def replace(self, name: str, content: bytes) -> None:
        with self._explaining():
            self._bucket.put(self._prefix + name, content)

    def create(self, name: str, content: bytes) -> bool:
        """Write a file unless it exists. It looks first, as some services ignore a condition."""
        key = self._prefix + name
        with self._explaining():
            return self._bucket.get(key) is None and self._bucket.put_if_absent(key, content)

    def remove(self, name: str) -> None:
        with self._explaining():
            self._bucket.delete(self._prefix + name)

    def names(self) -> list[str]:
        with self._explaining():
            return [key.removeprefix(self._prefix) for key in self._bucket.keys(self._prefix)]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except MeltanoDagsterError:
            raise
        except Exception as error:  # noqa: BLE001 - the three libraries share no base class
            reason = Masker(self._secrets).mask(str(error)).strip().partition("\n")[0]
            raise StorageError(
                f"The state backend {self.label} cannot be used: {reason or type(error).__name__}",
                code="state-backend",
            ) from None
