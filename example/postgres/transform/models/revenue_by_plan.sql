select customers.plan, count(*) as order_count, sum(orders.amount) as revenue
from {{ source('shop', 'orders') }} as orders
join {{ ref('customer_history') }} as customers on customers.id = orders.customer_id
where customers.dbt_valid_to is null
group by customers.plan
