"""The loaders that write CSV, JSON or Parquet files into a folder."""

from __future__ import annotations

from pathlib import PurePosixPath

from meltano_dagster.destinations.family import Family


class Folder(Family, frozen=True):
    """The loaders that write files into a folder. Their `engine` is the files' format."""

    @property
    def folder(self) -> str | None:
        folder = self.setting(
            *("output_path", "destination_path", "output_path_prefix", "filepath"),
            *("s3_path", "s3_key_prefix", "path"),
        )
        return folder and folder.partition("?")[0]

    @property
    def address(self) -> str | None:
        return "/".join(filter(None, [self.setting("s3_bucket"), self.folder])).rstrip("/") or None

    def schema(self, stream: str) -> str | None:
        return PurePosixPath(self.folder or "").name or None

    def names(self, stream: str) -> list[str]:
        return [self.setting("custom_name") or stream]

    def overwrites(self, stream: str | None) -> bool:
        """Whether a load replaces a file. One with the run's time in its name does not."""
        if "{timestamp}" in (self.setting("file_naming_scheme") or ""):
            return False
        return super().overwrites(stream)

    @property
    def appends(self) -> bool:
        return not self.overwrites(None)


class SdkCsv(Folder, frozen=True):
    """MeltanoLabs' target-csv, which starts each file anew whatever `overwrite_behavior` says."""

    def overwrites(self, stream: str | None) -> bool:
        return "{timestamp}" not in (self.setting("file_naming_scheme") or "")
