select
    cast(id as integer) as product_id,
    name as product_name,
    category,
    cast(price as decimal(12, 2)) as price,
    cast(weight_kg as decimal(9, 3)) as weight_kg
from {{ source('shop', 'products') }}
