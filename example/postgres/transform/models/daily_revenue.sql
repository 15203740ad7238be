select ordered_on, count(*) as order_count, sum(amount) as revenue
from {{ source('shop', 'orders') }}
group by ordered_on
