# Replicates a shop's PostgreSQL database into a warehouse, then builds on it with dbt.
# The connection values fit `python server.py`. Variables such as TAP_POSTGRES_HOST override them,
# and the passwords come from TAP_POSTGRES_PASSWORD, TARGET_POSTGRES_PASSWORD and DBT_POSTGRES_PASSWORD.
project_id: 5b0aa35c-459b-41e7-9a23-557eda6fef05
send_anonymous_usage_stats: false
default_environment: dev

environments:
- name: dev

jobs:
- name: replicate-shop
  tasks:
  - tap-postgres target-postgres
  - dbt-postgres:build

schedules:
- name: hourly-shop
  job: replicate-shop
  interval: '@hourly'

plugins:
  extractors:
  - name: tap-postgres
    namespace: tap_postgres
    pip_url: meltanolabs-tap-postgres==0.10.0
    capabilities: [catalog, discover, state]
    settings:
    - {name: host, value: 127.0.0.1}
    - {name: port, kind: integer, value: 54320}
    - {name: user, value: shop}
    - {name: password, sensitive: true}
    - {name: database, value: shop}
    - {name: filter_schemas, kind: array, value: [public]}
    metadata:
      '*':
        replication-method: INCREMENTAL
        replication-key: updated_at

  loaders:
  - name: target-postgres
    namespace: target_postgres
    pip_url: meltanolabs-target-postgres==0.8.1
    settings:
    - {name: host, value: 127.0.0.1}
    - {name: port, kind: integer, value: 54320}
    - {name: user, value: shop}
    - {name: password, sensitive: true}
    - {name: database, value: warehouse}
    - {name: default_target_schema, value: raw}

  transformers:
  - name: dbt-postgres
    namespace: dbt_postgres
    pip_url: dbt-core<1.12 dbt-postgres==1.11.0
    executable: dbt
    commands:
      build: build
      run: run
      snapshot: snapshot
      test: test
    settings:
    - {name: host, value: 127.0.0.1}
    - {name: port, kind: integer, value: 54320}
    - {name: user, value: shop}
    - {name: password, sensitive: true}
    - {name: dbname, value: warehouse}
    - {name: schema, value: analytics}
    - {name: project_dir, value: $MELTANO_PROJECT_ROOT/transform}
    - {name: profiles_dir, env: DBT_PROFILES_DIR, value: $MELTANO_PROJECT_ROOT/transform/profiles/postgres}
