"""Where the process starts, with the two measures that keep a short run short."""

import dataclasses
import gc
from collections.abc import Callable
from functools import cache
from typing import Any


def main() -> None:
    # Modules and catalogs are many objects that all stay, and looking among them for garbage, on
    # the way and again at exit, takes a tenth of a short run.
    gc.set_threshold(200_000)
    _defer_dataclass_methods()
    from meltano_dagster.cli.main import main as command

    gc.freeze()
    try:
        command()
    finally:
        gc.freeze()


def _defer_dataclass_methods() -> None:
    """Have `__repr__`, `__eq__` and their like compiled when they are first called.

    Python 3.10 to 3.12 compile each one apart as its class is defined, which takes a sixth of a
    short run, and few are ever called. Python 3.13 has no such function, and less need.
    """
    if (create := getattr(dataclasses, "_create_fn", None)) is None:
        return

    def deferred(name: str, *parts: Any, **options: Any) -> Callable[..., Any]:
        compiled = cache(lambda: create(name, *parts, **options))
        module = (options.get("globals") or {}).get("__name__", "")
        if name == "__init__" or not module.startswith("meltano_dagster."):
            return compiled()  # type: ignore[no-any-return]

        def method(*arguments: Any) -> Any:
            return compiled()(*arguments)

        method.__name__ = name
        return method

    dataclasses._create_fn = deferred  # type: ignore[attr-defined]
