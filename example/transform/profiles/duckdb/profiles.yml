# The values are the settings of the dbt-duckdb plugin in meltano.yml.
shop:
  target: duckdb
  outputs:
    duckdb:
      type: duckdb
      path: "{{ env_var('DBT_DUCKDB_PATH') }}"
      schema: "{{ env_var('DBT_DUCKDB_SCHEMA') }}"
