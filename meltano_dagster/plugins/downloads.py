"""Fetching a small document over HTTP, within limits of time, size and tries."""

from __future__ import annotations

import json
import re
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from meltano_dagster.errors import InstallError

if TYPE_CHECKING:
    import httpx

TIMEOUT_SECONDS = 10.0
MAX_BYTES = 16 * 2**20
_TIMEOUTS_PER_DOWNLOAD = 6  # Bounds a server that answers, but only a little at a time.
_PAUSES_SECONDS = (0.0, 0.1, 0.3, 0.9)  # Before each try.
_PASSING_STATUSES = {429, 500, 502, 503, 504}
_MAX_REDIRECTS = 10
_PLAIN_HOST = re.compile(r"\w+://[\w-]+(\.[\w-]+)+(:\d+)?/")


@dataclass(frozen=True)
class Reply:
    url: str  # Fit to be shown.
    status: int
    body: bytes

    def content(self, hint: str) -> bytes:
        """Return the body of a successful reply, or raise with what the server said."""
        if self.status == 200:
            return self.body
        from httpx import codes

        status = f"{self.status} {codes.get_reason_phrase(self.status)}".strip()
        raise InstallError(f"{self.url} answered {status}{self._explanation()}.", hint)

    def _explanation(self) -> str:
        try:
            message = str(json.loads(self.body)["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            return ""
        return ": " + "".join(filter(str.isprintable, message[:300])).rstrip(". ")


def without_credentials(url: str) -> str:
    """The URL without the user, password and query, any of which can be a token."""
    if not _PLAIN_HOST.match(url):  # An unescaped password may have any character.
        url = re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL)
    return re.split("[?&]", url)[0]


def download(
    url: str, *, timeout: float, home: str | None = None, authorization: str | None = None
) -> Reply:
    """GET `url`. Credentials, in `authorization` or `home`, go only to the origin of `home`."""
    import httpx

    shown = without_credentials(url)
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        try:
            with _client(timeout) as client:
                reply = _follow(client, httpx.URL(url), httpx.URL(home or url), authorization)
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
        if reply.status not in _PASSING_STATUSES:
            return reply
        cause = f"it answered {reply.status} {httpx.codes.get_reason_phrase(reply.status)}"
    raise InstallError(
        f"{shown} could not be fetched in {len(_PAUSES_SECONDS)} tries: {cause}.",
        "Check the address and the network, then try again.",
    )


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
) -> Reply:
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
                return Reply(shown, response.status_code, _body(response, shown, deadline))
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
