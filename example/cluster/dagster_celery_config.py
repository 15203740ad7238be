"""Celery's settings. A dagster-celery worker imports a module of this name from its PYTHONPATH."""

import os

broker_url = result_backend = os.environ["CELERY_BROKER_URL"]

# A worker that dies must hold no step but those it has begun, and must have reported those.
worker_disable_prefetch = True
task_track_started = True

# Otherwise plugins' output would go to the worker's log, and not to the step's.
worker_redirect_stdouts = False
