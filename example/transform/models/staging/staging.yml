models:
- name: stg_customers
  description: Customers, with typed columns.
  columns:
  - name: customer_id
    description: The customer's key.
    data_tests: [not_null]
  - name: email_hash
    description: The SHA-256 of the email address, or null for a customer who gave none.

- name: stg_products
  description: Products, with exact prices and weights.
  columns:
  - name: product_id
    description: The product's key.
    data_tests: [unique]
  - name: price
    description: The price of one unit, in euros.
    data_tests: [not_null]

- name: stg_orders
  description: Orders, each for one product.
  columns:
  - name: order_id
    description: The order's key.
    data_tests: [unique]
  - name: customer_id
    description: Who placed the order.
    data_tests:
    - relationships:
        name: orders_have_a_customer
        arguments: {to: ref('stg_customers'), field: customer_id}
  - name: discount
    description: Euros taken off the whole order.
  - name: status
    description: How far the order has come.
    data_tests:
    - accepted_values:
        name: orders_have_a_known_status
        arguments: {values: [placed, shipped, delivered, returned]}
