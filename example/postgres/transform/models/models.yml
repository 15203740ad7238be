models:
- name: daily_revenue
  description: Orders and revenue for each day that had any.
  columns:
  - name: ordered_on
    description: The day.
    data_tests: [unique]
  - name: revenue
    description: Euros paid.
    data_tests: [not_null]

- name: revenue_by_plan
  description: Orders and revenue by the plan that their customers are on now.
  columns:
  - name: plan
    description: The name of the plan.
    data_tests: [unique]
  - name: revenue
    description: Euros paid.
