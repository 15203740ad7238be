"""The client of Meltano Hub, or of a project's own Hub, with limits of time, size and tries."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError, InstallError, suggest
from meltano_dagster.plugins.lock_files import is_safe_name, lock_content
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.plugin_reader import UNNAMED_VARIANTS

if TYPE_CHECKING:
    import httpx

TIMEOUT_SECONDS = 10.0
MAX_BYTES = 16 * 2**20
_TIMEOUTS_PER_DOWNLOAD = 6  # Bounds a server that answers, but only a little at a time.
_PAUSES_SECONDS = (0.0, 0.1, 0.3, 0.9)  # Before each try.
_PASSING_STATUSES = {429, 500, 502, 503, 504}
_MAX_REDIRECTS = 10
_PLAIN_HOST = re.compile(r"\w+://[\w-]+(\.[\w-]+)+(:\d+)?/")


def without_credentials(url: str) -> str:
    """The URL without the user, password and query, any of which can be a token."""
    if not _PLAIN_HOST.match(url):  # An unescaped password may have any character.
        url = re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL)
    return re.split("[?&]", url)[0]


def _download(
    url: str, *, timeout: float, hub: str | None = None, authorization: str | None = None
) -> bytes:
    """Fetch `url`. Credentials, in `authorization` or `hub`, go only to the origin of `hub`."""
    import httpx

    shown = without_credentials(url)
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        try:
            with _client(timeout) as client:
                status, body = _follow(client, httpx.URL(url), httpx.URL(hub or url), authorization)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol):
            raise InstallError(
                f"'{shown}' is not an HTTP address.",
                "Start it with https://, and percent-encode any password in it.",
            ) from None
        except (httpx.LocalProtocolError, UnicodeError):  # Their text would show the header.
            raise InstallError(
                f"The request to {shown} holds characters that HTTP does not allow.",
                "Check the address and its credentials for line breaks and accents.",
            ) from None
        except httpx.HTTPError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            continue
        if status == 200:
            return body
        answer = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
        if status not in _PASSING_STATUSES:
            setting = "hub_url_auth" if status in (401, 403) else "hub_url"
            hint = f"Check the project's {setting} setting." if hub else "Check the address."
            raise InstallError(f"{shown} answered {answer}{_explanation(body)}.", hint)
        cause = f"it answered {answer}"
    raise InstallError(
        f"{shown} could not be fetched in {len(_PAUSES_SECONDS)} tries: {cause}.",
        "Check the address and the network, then try again.",
    )


def _explanation(body: bytes) -> str:
    """What the server said of its refusal."""
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    return ": " + "".join(filter(str.isprintable, message[:300])).rstrip(". ")


def _client(timeout: float) -> httpx.Client:
    import httpx

    try:
        return httpx.Client(timeout=timeout)
    except (ImportError, OSError, ValueError) as error:
        raise InstallError(
            f"The proxy or certificate settings cannot be used: {error}",
            "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and SSL_CERT_FILE.",
        ) from None


def _follow(
    client: httpx.Client, url: httpx.URL, home: httpx.URL, authorization: str | None
) -> tuple[int, bytes]:
    shown = without_credentials(str(url))
    deadline = time.monotonic() + _TIMEOUTS_PER_DOWNLOAD * (client.timeout.read or 0)
    for _ in range(_MAX_REDIRECTS):
        headers = {"User-Agent": "meltano-dagster", "Accept": "application/json, */*"}
        if (url.scheme, url.host, url.port) == (home.scheme, home.host, home.port):
            if authorization:
                headers["Authorization"] = authorization.strip()
            elif home.userinfo:
                url = url.copy_with(userinfo=home.userinfo)
        with client.stream("GET", url, headers=headers) as response:
            if not response.has_redirect_location:
                return response.status_code, _body(response, shown, deadline)
            url = url.join(response.headers["Location"])
    raise InstallError(f"{shown} redirects more than {_MAX_REDIRECTS} times.")


def _body(response: httpx.Response, shown: str, deadline: float) -> bytes:
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > MAX_BYTES:
            raise InstallError(f"{shown} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        if time.monotonic() > deadline:
            raise InstallError(f"{shown} is arriving too slowly.", "Try again later.")
    return bytes(body)


HUB_TYPES = tuple(plugin_type.value for plugin_type in PluginType)


class HubEntry(Confidential, frozen=True):
    """A plugin in the Hub's index. `references` has the address of each variant's definition."""

    name: str
    default_variant: str
    references: Mapping[str, str]

    @property
    def variants(self) -> tuple[str, ...]:
        """The names of its variants, the default first."""
        return tuple(sorted(self.references, key=lambda name: name != self.default_variant))


class Hub:
    """A client of a Hub, made from the settings `hub_url`, `hub_url_auth` and `hub_api_root`."""

    def __init__(
        self,
        url: str,
        *,
        auth: str | None = None,
        api_root: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        self._root = api_root.rstrip("/") if api_root else f"{url.rstrip('/')}/meltano/api/v1"
        self._auth = auth
        self._timeout = timeout
        self._indexes: dict[str, list[HubEntry]] = {}

    def index(self, plugin_type: str) -> list[HubEntry]:
        """Return the plugins of a type, by name. Each index is fetched once."""
        if plugin_type not in HUB_TYPES:
            raise ConfigurationError(
                f"The Hub has no plugins of type '{plugin_type}'.", suggest(plugin_type, HUB_TYPES)
            )
        if plugin_type not in self._indexes:
            url = f"{self._root}/plugins/{plugin_type}/index"
            try:
                self._indexes[plugin_type] = _entries(self._get(url), url)
            except (AttributeError, LookupError, TypeError, ValueError):
                raise _unexpected(url, "an index of plugins") from None
        return list(self._indexes[plugin_type])

    def definition(self, plugin_type: str, name: str, variant: str | None = None) -> dict[str, Any]:
        """Return the content of the plugin's lock file, whose `variant` is the one chosen."""
        entries = {entry.name: entry for entry in self.index(plugin_type)}
        if name not in entries:
            raise ConfigurationError(
                f"The Hub has no '{name}' among its {plugin_type}.", suggest(name, entries)
            )
        entry = entries[name]
        chosen = entry.default_variant if variant in UNNAMED_VARIANTS else variant
        if chosen not in entry.references:
            raise ConfigurationError(
                f"The Hub has no variant '{chosen}' of '{name}'.",
                suggest(str(chosen), entry.variants),
            )
        url = entry.references[chosen]
        try:
            content = lock_content(plugin_type, self._get(url))
        except ConfigurationError as error:
            raise InstallError(f"{without_credentials(url)}: {error.problem.message}") from None
        if (content["name"], content.get("variant")) != (name, chosen):
            raise _unexpected(url, f"the definition of '{name}', variant '{chosen}'")
        return content

    def _get(self, url: str) -> Any:
        body = _download(url, timeout=self._timeout, hub=self._root, authorization=self._auth)
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            raise _unexpected(url, "JSON") from None


def fetch_reference(url: str) -> str:
    """Return the text of a definition that is published at `url`, for `add --from-ref`."""
    body = _download(url, timeout=TIMEOUT_SECONDS)
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError:
        message = f"{without_credentials(url)} is not UTF-8 text."
        raise InstallError(message, "Check the address.") from None


def _entries(index: Any, url: str) -> list[HubEntry]:
    """Read an index. A name that could not be part of a path is left out."""
    return [
        HubEntry(
            name,
            str(plugin["default_variant"]),
            {
                variant: urljoin(url, details["ref"])
                for variant, details in plugin["variants"].items()
                if is_safe_name(variant)
            },
        )
        for name, plugin in sorted(index.items())
        if is_safe_name(name)
    ]


def _unexpected(url: str, expected: str) -> InstallError:
    return InstallError(
        f"{without_credentials(url)} did not answer with {expected}.",
        "Check the project's hub_url setting.",
    )
