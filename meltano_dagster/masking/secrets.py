"""Which values are secret: by a setting's definition, by their names, or by what they hold.

A value that nothing declares may still hold a secret, as a URL, a connection string, JSON text or
a header does.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from meltano_dagster.project.setting import Setting

HIDDEN = "*****"

Span = tuple[int, int]

_WORD_BREAK = re.compile(r"(?<=[a-z\d])(?=[A-Z][a-z])")
_SECRET_NAME = re.compile(
    r"^dbt_env_secret|(?:passw(?:or)?ds?|.[_.-]pwd?|(?-i:^pwd)|(?:^|[_.-])(?:"
    r"pass(?:wrd|phrase|code)?|(?:client|app)?secrets?|(?:access|refresh|auth|api)?tokens?|jwt|"
    r"credentials|authorization|bearer|cookie|connection_string|webhook(?:[_-]?url)?|"
    r"pat|sas|salt|pepper|hash[_-]?seed|"
    r"(?:h?api|private|secret|access|account|shared|signing|encryption|subscription|master|license|"
    r"auth|app|application|hmac|sas|functions|consumer|developer)[_-]?keys?))"
    r"(?:[_-]?\d+|[_-](?:prod|production|staging|stage|dev|test|live|b64|base64|json|pem|"
    r"contents?|value))?$",
    re.IGNORECASE,
)
_SHORTEST_GUESS = 6
_SHORTEST_KEY_IN_URL = 20
_STRUCTURE = re.compile(r"[:= ]")  # Most values are one word, and hold nothing.
_HINTS = ("pass", "pwd", "secret", "token", "key", "cred", "auth", "cookie", "sig", "connection")

# Few runs need the patterns below, so each is compiled only when it is first used.
_PASSWORD_NAME = r"(?i)(?:passw(?:or)?d|^pwd)$"
# These say secret only in a URL or a connection string: an email has a signature too.
_SIGNATURE_NAME = r"(?i)^sig$|signature$"
# People leave `@` and `/` in a password unescaped, so it runs to the last `@` that may end it.
_LOGINS = (
    r"://[^\s:/]{0,256}:([^\s/]{1,2000})(?=@)",
    # In a web address, a number is a port, and a later `@` belongs to the path.
    r"://(?:(?<=http://)|(?<=https://))[^\s:/@\[]{1,256}:(?!\d+\b)([^\s@,'\"]{1,2000})(?=@)",
    r"://(?<!http://)(?<!https://)[^\s:/@\[]{0,256}:((?:(?![?;]\w+=|://)[^\s,'\"]){1,2000})(?=@)",
    # A user name that stands alone, and is long enough to be a token.
    r"://(?:(?<=http://)|(?<=https://))([^\s:/@]{16,2000})(?=@)",
)
_QUERY = r"://(?<=\w://)[^\s?;]{0,2000}[?;]\S+"  # A literal start is found quickly.
_PARAMETER = r"(?<=[?&;])([\w.-]+)=([^\s&;#'\"]+)"
_IN_ODBC_CONNECT = r"(?i)(?:%3B|=)(?:pwd|password)%3D((?:(?!%3B)[^\s&'\"])+)"
_BEARER = r"Bearer +(?=[\w.~+/=-]{0,64}\d)([\w.~+/=-]{12,})"

_ASSIGNMENT = r"(?<![\w.-])([\w.-]+)( *= *)"
_QUOTED = r"'((?:\\.|''|[^'\\])*)'|\"((?:\\.|\"\"|[^\"\\])*)\"|\{((?:\}\}|[^}])*)\}"
# By what comes before it, a bare value: in ODBC and JDBC, in a query, and in libpq or at the start.
_BARE = {
    ";": r"[^;\n]*[^;\s]",
    "&": r"[^&#\s]+",
    "": r"(?:(?![;&][\w .-]{1,64}=|;(?:\s|$))(?:\\.|\S))+",
}
_NAMED_FORMS = (
    # A header, which ends with its line or where the next one begins.
    r"(?m)(?:^|[\"',;])[ \t]*(?P<name>[\w-]+): *[\"']?"
    r"(?P<value>[^\s\"'](?:(?![,;] *[\w-]{1,64}: )[^\r\n\"'])*)",
    r"\"(?P<name>[\w.-]+)\": *\"(?P<value>(?:\\.|[^\"\\])+)\"",  # JSON among other text
    r"'(?P<name>[\w.-]+)': *'(?P<value>(?:\\.|[^'\\])+)'",
    r"(?<!\S)--(?P<name>[\w-]+) +[\"']?(?P<value>[^\s\"'-][^\s\"']*)",
)
# By a piece of text that it holds, each form of a whole value that needs no name to be known.
_UNNAMED_FORMS = {
    "Bearer ": r"Bearer +([\w.~+/=-]{12,})$",
    "bearer ": r"bearer +([\w.~+/=-]{12,})$",
    "Basic ": r"Basic +([\w.~+/=-]{12,})$",
    "jdbc:oracle:": r"jdbc:oracle:\w+:[^\s/@]+/(\S+)(?=@)",
    "@tcp(": r"[\w.-]+:(\S+)(?=@tcp\()",  # Go's MySQL driver
    "@": r"[\w.-]+:([^\s/]+)(?=@[\w.-]+(?::\d+)?/)",  # A URL with no scheme, as Snowflake's for Go
    # No quote, comma or space ends a password in a URL that is a value by itself.
    "://": r"[\w+.-]+(?<!http)(?<!https)://[^\s:/@\[]*:((?:(?![?;]\w+=|://).)+)(?=@)",
    "hooks.slack.com": r"https://hooks\.slack\.com/services/\w+/\w+/(\w+)",
    "PRIVATE KEY": r"(?s)\s*(-----BEGIN [A-Z ]*PRIVATE KEY-----.+)",
}
_SCHEME = r"([A-Za-z][\w-]{1,20}) +(\S{6,})"


@lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    """Whether a name says secret, for the settings and variables that nothing declares."""
    if name.startswith("stream_maps."):  # It is a column's, such as a `password` that is dropped.
        return False
    return _SECRET_NAME.search(_WORD_BREAK.sub("_", name)) is not None


def is_secret(setting: Setting, value: Any) -> bool:
    """Whether a setting is a secret: by its declaration or, if it has none, by its name."""
    return setting.sensitive or (setting.custom and is_named_secret(setting.name, value))


def is_named_secret(name: str, value: Any) -> bool:
    """Whether a name says secret, and its value is too long to be such as `true` or `none`."""
    if type(value) is int and name.lower().endswith("s"):  # A count, such as `max_tokens`.
        return False
    items = value if isinstance(value, list) else [value]
    is_long = any(type(item) in (str, int) and len(str(item)) >= _SHORTEST_GUESS for item in items)
    # In a DSN whose parts have names, those tell its secret from the rest.
    is_dsn = name.lower().endswith("dsn") and "=" not in str(value)
    return is_long and (is_dsn or looks_secret(name))


def secrets_in(value: Any, *, whole: bool) -> Iterator[str]:
    """Yield the secrets inside a value, or all of its text if it is secret as a `whole`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            if whole or key != "stream_maps":
                yield from secrets_in(item, whole=whole or _is_secret_entry(value, key))
    elif isinstance(value, list):
        for item, is_named in _items(value):
            yield from secrets_in(item, whole=whole or is_named)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield from inner_secrets(str(value))
        if whole:
            yield from (str(value), *_credentials(str(value)))


def redact(value: Any, *, whole: bool) -> Any:
    """The value with its secrets hidden, for a user who asked to see it."""
    if whole and value:
        return HIDDEN
    if isinstance(value, Mapping):
        return {
            key: item if key == "stream_maps" else redact(item, whole=_is_secret_entry(value, key))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [redact(item, whole=is_named) for item, is_named in _items(value)]
    if not isinstance(value, str):
        return value
    if (parsed := _as_json(value)) is not None:
        hidden = redact(parsed, whole=False)
        return value if hidden == parsed else json.dumps(hidden, ensure_ascii=False)
    return hide(value, _spans_in_setting(value))


def inner_secrets(text: str) -> Iterator[str]:
    """The secrets inside a setting's text, as they are written and as a program reads them."""
    if not _STRUCTURE.search(text):
        return
    if (parsed := _as_json(text)) is not None:
        yield from secrets_in(parsed, whole=False)
        return
    for start, end in _spans_in_setting(text):
        written = text[start:end]
        unescaped = re.sub(r"\\(.)|(['\"}])\2", lambda match: match[1] or match[2], written)
        first = re.split(r",[\w-]+=", written)[0]  # The comma may part two settings.
        forms = [written, unquote(written), unescaped, first, *_credentials(written)]
        yield from filter(None, dict.fromkeys(forms))


def url_secrets(text: str) -> Iterator[str]:
    for start, end in _spans_in_urls(text):
        yield from (text[start:end], unquote(text[start:end]))


def hide_url_secrets(text: str) -> str:
    return hide(text, _spans_in_urls(text))


def evident_spans(text: str) -> list[Span]:
    """Where any text, such as a log line, shows a secret that no setting holds."""
    bearers = re.finditer(_BEARER, text) if "Bearer " in text else ()
    return [*_spans_in_urls(text), *(match.span(1) for match in bearers)]


def hide(text: str, spans: Iterable[Span]) -> str:
    pieces, position = [], 0
    for start, end in sorted(spans):  # They may overlap.
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def _is_secret_entry(mapping: Mapping[Any, Any], key: Any) -> bool:
    """Whether an entry is named as a secret, also in the form `{name: X-Api-Key, value: ...}`."""
    name = mapping.get("name", mapping.get("key", key)) if key == "value" else key
    return is_named_secret(str(name), mapping[key])


def _items(items: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Each item, and whether the one before it is an option or a header that says secret."""
    for before, item in zip(["", *items], items, strict=False):
        is_name = isinstance(before, str) and re.match(r"(?i)--|x-|authorization$", before)
        yield item, bool(is_name) and str(item)[:2] != "--" and is_named_secret(before, item)


def _as_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False) if text.lstrip()[:1] in ("{", "[", '"') else None
    return None


def _credentials(secret: str) -> Iterator[str]:
    """The token of `Bearer TOKEN`, the password in `Basic`, and each value of a cookie."""
    if match := re.fullmatch(_SCHEME, secret.strip()):
        is_known = match[1].lower() in ("bearer", "basic", "token", "apikey", "sso-key")
        if is_known or len(match[2]) >= _SHORTEST_KEY_IN_URL:
            yield match[2]
        with suppress(ValueError):
            if match[1].lower() == "basic":
                user, _, password = base64.b64decode(match[2]).decode().partition(":")
                yield max(user, password, key=len) if len(password) <= 1 else password
    if re.search(r"(?i)(?:^|; *)[\w.-]{0,64}(?:sess|sid|auth|token)[\w.-]{0,64}=", secret):
        yield from re.findall(r"=([^\s;]{12,})", secret)


def _spans_in_urls(text: str) -> Iterator[Span]:
    if "://" not in text:
        return
    for pattern in _LOGINS if "@" in text else ():
        yield from (match.span(1) for match in re.finditer(pattern, text))
    if "%3" in text:
        yield from (match.span(1) for match in re.finditer(_IN_ODBC_CONNECT, text))
    for url in re.finditer(_QUERY, text) if "=" in text else ():
        for match in re.compile(_PARAMETER).finditer(text, *url.span()):
            is_key = match[1] in ("key", "code") and len(match[2]) >= _SHORTEST_KEY_IN_URL
            if is_key or _is_secret_parameter(match[1], match[2]):
                yield match.span(2)


def _is_secret_parameter(name: str, value: str) -> bool:
    if re.search(_PASSWORD_NAME, name):
        return value.lower() not in ("", "true", "false", "yes", "no")
    is_signature = len(value) >= _SHORTEST_GUESS and re.search(_SIGNATURE_NAME, name) is not None
    return is_signature or (looks_secret(name) and is_named_secret(name, value))


def _spans_in_setting(text: str) -> Iterator[Span]:
    yield from evident_spans(text)
    for piece, pattern in _UNNAMED_FORMS.items():
        if piece in text and (found := re.match(pattern, text)):
            yield found.span(1)
    if not any(map(text.lower().__contains__, _HINTS)):
        return
    yield from _assigned_spans(text) if "=" in text else ()
    for pattern in _NAMED_FORMS if ":" in text or "--" in text else ():
        for match in re.finditer(pattern, text):
            if is_named_secret(match["name"], match["value"]) and match["value"][:2] != "//":
                yield match.span("value")


def _assigned_spans(text: str) -> Iterator[Span]:
    """Find the secrets in `name=value`, as libpq, ODBC, JDBC, Azure and URLs write it."""
    position, assignment = 0, re.compile(_ASSIGNMENT)
    while match := assignment.search(text, position):
        name, start = match[1], match.end()
        position = start
        if not (_is_secret_parameter(name, "a secret") and text[start : start + 1] != "="):
            continue
        if match[2] != "=" and not re.search(f"{_PASSWORD_NAME}|secret", name):
            continue  # It is as likely to be SQL.
        if name == "PWD" and ";" not in text and text[start : start + 1] in "/$~.":
            continue  # It is the working directory.
        if match[2].endswith(" ") and assignment.match(text, start):
            continue  # The value is empty.
        if quoted := re.compile(_QUOTED).match(text, start):
            span = quoted.span(quoted.lastindex or 0)
        else:
            before = text[max(0, match.start() - 8) : match.start()].rstrip()[-1:]
            bare = re.compile(_BARE.get(before.replace("?", "&"), _BARE[""])).match(text, start)
            span = bare.span() if bare else (start, start)
        position = span[1]
        if _is_secret_parameter(name, text[slice(*span)]):
            yield span
