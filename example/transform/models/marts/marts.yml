models:
- name: customer_revenue
  description: What each customer has bought and kept. Returned orders do not count.
  columns:
  - name: customer_id
    description: The customer's key.
    data_tests: [unique]
  - name: customer_name
    description: The name as the customer wrote it.
  - name: country
    description: The customer's country, or null if the `countries` seed lacks it.
  - name: order_count
    description: The number of orders.
  - name: revenue
    description: Euros paid, after discounts.
    data_tests: [not_null]
  - name: last_ordered_at
    description: When the latest order was placed, or null if there is none.
