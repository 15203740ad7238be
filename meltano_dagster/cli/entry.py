"""Where the process starts."""

import gc


def main() -> None:
    # Modules and catalogs are many objects that all stay, and looking among them for garbage, on
    # the way and again at exit, takes a tenth of a short run.
    gc.set_threshold(200_000)
    from meltano_dagster.cli.main import main as command

    gc.freeze()
    try:
        command()
    finally:
        gc.freeze()
