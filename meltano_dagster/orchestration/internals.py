"""All that we take from Dagster and dagster-dbt beyond their top-level exports."""

from dagster._core.definitions.metadata.metadata_value import ObjectMetadataValue
from dagster_dbt.core.dbt_cli_event import DbtCoreCliEventMessage

__all__ = ["DbtCoreCliEventMessage", "ObjectMetadataValue"]
