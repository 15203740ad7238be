select
    cast(id as integer) as order_id,
    cast(customer_id as integer) as customer_id,
    cast(product_id as integer) as product_id,
    cast(quantity as integer) as quantity,
    coalesce(cast(discount as decimal(12, 2)), 0) as discount,
    status,
    cast(ordered_at as timestamp) as ordered_at,
    note
from {{ source('shop', 'orders') }}
