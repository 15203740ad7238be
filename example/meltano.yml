# A small shop: three CSV files go into DuckDB with their emails hashed, then dbt builds on them.
# Every plugin is defined here in full, so the project needs neither the Hub nor lock files.
project_id: d16594a7-ffa7-4924-9676-a273c8d0e946
send_anonymous_usage_stats: false
default_environment: dev

environments:
- name: dev
  env:
    WAREHOUSE_PATH: ${MELTANO_PROJECT_ROOT}/output/dev.duckdb
- name: prod
  env:
    WAREHOUSE_PATH: ${MELTANO_PROJECT_ROOT}/output/prod.duckdb

jobs:
- name: refresh-shop
  tasks:
  - tap-spreadsheets hash-emails target-duckdb
  - dbt-duckdb:build

schedules:
- name: nightly-shop
  job: refresh-shop
  interval: 0 3 * * *

plugins:
  extractors:
  - name: tap-spreadsheets
    namespace: tap_spreadsheets
    pip_url: tap-spreadsheets==1.1.2 singer-sdk==0.52.5
    capabilities: [catalog, discover, state]
    settings:
    - {name: files, kind: array}
    config:
      # A file is sent only when it has changed. Values stay text, and so exact, until dbt casts them.
      files:
      - &csv
        table_name: customers
        path: data/customers.csv
        format: csv
        delimiter: ','
        quote_char: '"'
        primary_keys: [id]
      - {<<: *csv, table_name: products, path: data/products.csv}
      - {<<: *csv, table_name: orders, path: data/orders.csv}

  mappers:
  - name: meltano-map-transformer
    namespace: meltano_map_transformer
    pip_url: meltano-map-transform==0.12.3 singer-sdk==0.54.9
    executable: meltano-map-transform
    settings:
    - {name: stream_maps, kind: object}
    mappings:
    - name: hash-emails
      config:
        stream_maps:
          customers:
            email_hash: sha256(email) if email else None
            email: __NULL__

  loaders:
  - name: target-duckdb
    namespace: target_duckdb
    # Keep this duckdb pin: from 1.3 on, the loader silently drops the first row of each batch.
    pip_url: target-duckdb==0.8.0 duckdb==1.2.2
    settings:
    - {name: filepath}
    - {name: default_target_schema}
    config:
      filepath: ${WAREHOUSE_PATH}
      default_target_schema: raw

  utilities:
  - name: dbt-duckdb
    namespace: dbt_duckdb
    pip_url: dbt-core<1.12 dbt-duckdb==1.11.1 duckdb==1.2.2 meltano-dbt-ext==0.5.0
    executable: dbt_invoker
    commands:
      build: build
      run: run
      seed: seed
      test: test
    settings:
    - {name: path}
    - {name: schema, value: main}
    - {name: type, env: DBT_EXT_TYPE, value: duckdb}
    - {name: skip_pre_invoke, env: DBT_EXT_SKIP_PRE_INVOKE, kind: boolean, value: false}
    - {name: project_dir, env: DBT_PROJECT_DIR, value: $MELTANO_PROJECT_ROOT/transform}
    - {name: profiles_dir, env: DBT_PROFILES_DIR, value: $MELTANO_PROJECT_ROOT/transform/profiles/duckdb}
    - {name: target_path, env: DBT_TARGET_PATH, value: $MELTANO_PROJECT_ROOT/.meltano/transformers/dbt/target}
    config:
      path: ${WAREHOUSE_PATH}
