"""The code location. Each machine imports it by name, and finds its own copy of the project."""

import os

from dagster_celery import celery_executor

from meltano_dagster import build_meltano_definitions

redis = {"env": "CELERY_BROKER_URL"}

defs = build_meltano_definitions(
    os.environ["MELTANO_PROJECT_ROOT"],
    executor=celery_executor.configured({"broker": redis, "backend": redis}),
)
