seeds:
- name: countries
  description: The countries that the shop delivers to.
  columns:
  - name: code
    description: The two-letter ISO 3166 code.
    data_tests: [unique]
  - name: name
    description: The name in English.
  - name: region
    description: The sales region.
