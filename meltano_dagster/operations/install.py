"""`install`: several plugins at once, where one failure stops no other."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.installing import install
from meltano_dagster.runtime.runner import Runner


def install_plugins(
    runner: Runner,
    plugins: Iterable[Plugin],
    *,
    upgrade: bool = False,
    clean: bool = False,
    force: bool = False,
    parallelism: int | None = None,
) -> dict[Plugin, MeltanoDagsterError]:
    """Report each failure as it happens, and return them all."""
    sharing: dict[tuple[str, str], list[Plugin]] = {}
    for plugin in plugins:
        sharing.setdefault((plugin.type, plugin.directory_name), []).append(plugin)
    failures: dict[Plugin, MeltanoDagsterError] = {}

    def install_shared(group: list[Plugin]) -> None:
        try:
            if install(runner, group[0], upgrade=upgrade, clean=clean, force=force):
                runner.inform(f"Installed the {group[0]}.")
        except MeltanoDagsterError as error:
            failures.update(dict.fromkeys(group, error))
            if not runner.cancellation.reason:
                runner.emit(Notice("error", str(error)))

    with ThreadPoolExecutor(parallelism or os.cpu_count()) as pool:
        list(pool.map(install_shared, sharing.values()))
    runner.cancellation.raise_if_requested()
    return failures
