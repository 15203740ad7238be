"""The reference of annotations, from the table by which they are read."""

from docs.generate.markdown import document, table
from meltano_dagster.project import annotations
from meltano_dagster.project.annotations import Annotations, Option

_INTRODUCTION = """
# Annotations

Annotations are our options in meltano.yml. They go under `annotations.dagster`, which Meltano
ignores.

```yaml
annotations:
  dagster: {owners: [team:data], timezone: Europe/Paris}

plugins:
  extractors:
  - name: tap-events
    namespace: tap_events
    annotations:
      dagster:
        retries: 2
        freshness: {warn_after: 2h, fail_after: 1d}
        streams:
          'billing_*': {group: finance, deps: [exports/invoices]}
  loaders:
  - {name: target-warehouse, namespace: target_warehouse}

jobs:
- name: load-events
  tasks: [tap-events target-warehouse]
  annotations:
    dagster: {on_files: inbox/*.jsonl}
```

A plugin inherits its parent's annotations, and everything inherits the project's. Tags add up, and
any other option replaces the inherited one. Write a duration as `90m`, `2h`, `1d12h` or `1w`.

A misspelt key or a wrong value is a warning. In `mappings`, `new_columns` and `new_streams`, which
guard personal data, it is an error.

Below, a *stream* is a glob under an extractor's `streams`, and a *tool* is a utility or a
transformer, such as dbt. [Concepts](concepts.md) defines the other terms.
"""

_SECTIONS = {
    "## For assets\n\nSee [Dagster](dagster.md) and [dbt](dbt.md).": annotations.FOR_ASSETS,
    "## For steps and jobs\n\nSee [Dagster](dagster.md) and [deployment](deployment.md).": (
        annotations.FOR_JOBS
    ),
    "## For loads\n\nThese hold on the command line too. See [state](state.md), [drift](drift.md), "
    "[masking](masking.md),\n[direct copy](direct-copy.md) and [destinations](destinations.md).": (
        annotations.FOR_LOADS
    ),
}
_PLACES = {
    "extractors": "extractor",
    "mappers": "mapper",
    "loaders": "loader",
    "utilities": "tool",
    "transformers": "tool",
}


def page() -> str:
    parts = [_INTRODUCTION]
    for heading, options in _SECTIONS.items():
        rows = [_row(key, option) for key, option in options.items()]
        parts += [heading, table(("Key", "On", "Meaning"), rows)]
    return document("meltano_dagster/project/annotations.py", *parts)


def _row(key: str, option: Option) -> tuple[str, str, str]:
    places = dict.fromkeys(_PLACES.get(place, place) for place in option.places)
    default = getattr(Annotations(), key)
    note = f" Default: `{str(default).lower()}`." if default else ""
    return f"`{key}`", ", ".join(places), option.meaning + note
