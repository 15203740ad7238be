name: shop
profile: shop

flags:
  send_anonymous_usage_stats: false

# dbt_invoker runs `dbt clean`, which refuses Meltano's target path outside this folder.
clean-targets: [dbt_packages]

models:
  shop:
    staging:
      +materialized: view
    marts:
      +materialized: table
