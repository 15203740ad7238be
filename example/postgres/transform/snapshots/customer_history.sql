{% snapshot customer_history %}

{{ config(unique_key='id', strategy='check', check_cols=['name', 'plan']) }}

select id, name, plan from {{ source('shop', 'customers') }}

{% endsnapshot %}
