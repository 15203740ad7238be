"""Looking plugins up on Meltano Hub, or on a Hub of the project's own."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urljoin

from meltano_dagster.errors import ConfigurationError, InstallError, suggest
from meltano_dagster.plugins.downloads import TIMEOUT_SECONDS, download, without_credentials
from meltano_dagster.plugins.lock_files import is_safe_name, lock_content
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.plugin_reader import UNNAMED_VARIANTS

HUB_TYPES = tuple(plugin_type.value for plugin_type in PluginType)


@dataclass(frozen=True)
class HubEntry:
    """A plugin in the Hub's index. `references` has the address of each variant's definition."""

    name: str
    default_variant: str
    references: Mapping[str, str] = field(repr=False)

    @property
    def variants(self) -> tuple[str, ...]:
        """The default first."""
        return tuple(sorted(self.references, key=lambda name: name != self.default_variant))


class Hub:
    """A client, made from the settings `hub_url`, `hub_url_auth` and `hub_api_root`."""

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
        reply = download(url, timeout=self._timeout, home=self._root, authorization=self._auth)
        setting = "hub_url_auth" if reply.status in (401, 403) else "hub_url"
        try:
            return json.loads(reply.content(f"Check the project's {setting} setting."))
        except (ValueError, RecursionError):
            raise _unexpected(url, "JSON") from None


def fetch_reference(url: str) -> str:
    """Return the text of a definition that is published at `url`, for `add --from-ref`."""
    reply = download(url, timeout=TIMEOUT_SECONDS)
    try:
        return reply.content("Check the address.").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InstallError(f"{reply.url} is not UTF-8 text.", "Check the address.") from None


def _entries(index: Any, url: str) -> list[HubEntry]:
    """A name that could not be part of a path is left out, and does not hide the others."""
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
