snapshots:
- name: customer_history
  description: Every name and plan that a customer has had. The current row has no `dbt_valid_to`.
