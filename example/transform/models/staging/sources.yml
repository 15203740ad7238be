sources:
- name: shop
  description: The CSV files as target-duckdb loads them. Every value is text.
  schema: raw
  tables:
  - name: customers
    description: One row per customer, with a hash in place of the email address.
    columns:
    - name: id
      data_tests: [unique]
  - name: products
    description: One row per product.
  - name: orders
    description: One row per order.
