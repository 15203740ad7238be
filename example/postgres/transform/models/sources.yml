sources:
- name: shop
  description: The shop's tables as target-postgres loads them.
  schema: raw
  tables:
  - name: customers
    description: The stream public-customers.
  - name: orders
    description: The stream public-orders.
    columns:
    - name: id
      data_tests: [unique]
