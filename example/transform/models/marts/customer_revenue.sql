with kept_orders as (
    select
        orders.customer_id,
        count(*) as order_count,
        sum(orders.quantity * products.price - orders.discount) as revenue,
        max(orders.ordered_at) as last_ordered_at
    from {{ ref('stg_orders') }} as orders
    join {{ ref('stg_products') }} as products using (product_id)
    where orders.status <> 'returned'
    group by orders.customer_id
)

select
    customers.customer_id,
    customers.customer_name,
    countries.name as country,
    coalesce(kept_orders.order_count, 0) as order_count,
    coalesce(kept_orders.revenue, 0) as revenue,
    kept_orders.last_ordered_at
from {{ ref('stg_customers') }} as customers
left join kept_orders using (customer_id)
left join {{ ref('countries') }} as countries on countries.code = customers.country_code
