select
    cast(id as integer) as customer_id,
    name as customer_name,
    email_hash,
    city,
    postal_code,
    country_code,
    cast(signed_up_on as date) as signed_up_on
from {{ source('shop', 'customers') }}
