# The select command, and extras that come from variables.

- name: edit-and-list
  about: Patterns are added, excluded, removed and cleared.
  streams: &streams
    users: [id!, name, 'blob?', created+, bare~, address/city]
    orders: [id!, total]
  files:
    meltano.yml: &project |
      default_environment: dev
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, capabilities: [discover, catalog, state]}
        loaders: [{name: target-a, namespace: target_a, executable: probe-target}]
      environments: [{name: dev}]
  steps:
  - select tap-a users
  - select tap-a users name --exclude
  - {run: select tap-a --json --all, stdout: json}
  - select tap-a --rm users name --exclude
  - select tap-a --rm orders total
  - {run: select tap-a --json, stdout: json}
  - select tap-a --rm users '*'
  - invoke tap-a
  - select tap-a --clear
  - invoke tap-a
  expect:
  - {run: select tap-a users, ok: true}
  - {run: select tap-a users name --exclude, ok: true}
  - run: select tap-a --json --all
    ok: true
    stdout:
      enabled_patterns: [users.*, '!users.name']
      streams:
      - {stream: orders, property: id, selection: excluded}
      - {stream: orders, property: total, selection: excluded}
      - {stream: users, property: address, selection: automatic}
      - {stream: users, property: address.city, selection: selected}
      - {stream: users, property: bare, selection: automatic}
      - {stream: users, property: blob, selection: unsupported}
      - {stream: users, property: created, selection: selected}
      - {stream: users, property: id, selection: automatic}
      - {stream: users, property: name, selection: excluded}
  - {run: select tap-a --rm users name --exclude, ok: true}
  - {run: select tap-a --rm orders total, ok: false}
  - run: select tap-a --json
    ok: true
    stdout:
      enabled_patterns: [users.*]
      streams:
      - {stream: users, property: address, selection: automatic}
      - {stream: users, property: address.city, selection: selected}
      - {stream: users, property: bare, selection: automatic}
      - {stream: users, property: created, selection: selected}
      - {stream: users, property: id, selection: automatic}
      - {stream: users, property: name, selection: selected}
  - {run: select tap-a --rm users '*', ok: true}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected: {}
      flags: --catalog --config
  - {run: select tap-a --clear, ok: true}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          users: [address, address/city, bare, created, id, name]
          orders: [id, total]
      flags: --catalog --config

- name: only-an-exclusion
  about: A list that only excludes selects nothing.
  files: {meltano.yml: *project}
  steps:
  - select tap-a --exclude users
  - {run: select tap-a --json, stdout: json}
  - run tap-a target-a
  expect:
  - {run: select tap-a --exclude users, ok: true}
  - run: select tap-a --json
    ok: true
    stdout:
      enabled_patterns: ['!users.*']
      streams: []
  - run: run tap-a target-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected: {}
      flags: --catalog --config
    - target: target-a
      config: {}
      flags: --config
      records: []

- name: in-an-environment
  about: select edits the environment that is named, and passes over the default one.
  files: {meltano.yml: *project}
  steps:
  - select tap-a users
  - --environment=dev select tap-a orders
  - {run: select tap-a --json, stdout: json}
  - invoke tap-a
  expect:
  - {run: select tap-a users, ok: true}
  - {run: --environment=dev select tap-a orders, ok: true}
  - run: select tap-a --json
    ok: true
    stdout:
      enabled_patterns: [users.*]
      streams:
      - {stream: users, property: id, selection: automatic}
      - {stream: users, property: name, selection: selected}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          orders: [id, total]
      flags: --catalog --config

- name: extras-from-variables
  about: select, select_filter, metadata and schema can come from variables.
  files: {meltano.yml: *project}
  steps:
  - run: invoke tap-a
    env:
      TAP_A__SELECT: '["users.name"]'
      TAP_A__METADATA: '{"users.replication-method": "INCREMENTAL", "*": {"id": {"is-replication-key": true}}}'
      TAP_A__SCHEMA: '{"users": {"extra": {"type": "integer"}}}'
  - {run: invoke tap-a, env: {TAP_A__SELECT_FILTER: '["!users"]', TAP_A_METADATA: '{"orders": {"k": 1}}'}}
  - {run: select tap-a --json --all, stdout: json, env: {TAP_A__SELECT_FILTER: '["users"]'}}
  - {run: el tap-a target-a --select users, env: {TAP_A__SELECT_FILTER: '["orders"]'}}
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          users: [extra, id, name]
        metadata:
          users: {replication-method: INCREMENTAL}
          users/id: {is-replication-key: true}
          orders/id: {is-replication-key: true}
        fields:
          users: {replication_method: INCREMENTAL}
        schema:
          users/extra: {type: integer}
      flags: --catalog --config
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          orders: [id, total]
        metadata:
          orders: {k: 1}
        fields:
          orders: {k: 1}
      flags: --catalog --config
  - run: select tap-a --json --all
    ok: true
    stdout:
      enabled_patterns: ['*.*']
      streams:
      - {stream: orders, property: id, selection: excluded}
      - {stream: orders, property: total, selection: excluded}
      - {stream: users, property: id, selection: automatic}
      - {stream: users, property: name, selection: selected}
  - run: el tap-a target-a --select users
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          users: [id, name]
      flags: --catalog --config
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 1, "name": 1}']

- name: stream-names-with-dots
  about: A dot in a stream's name is escaped, or matched by a glob.
  streams: {db.users: [id!, name, a b], db.orders: [id!, total]}
  files:
    meltano.yml: |
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          capabilities: [discover, properties]
          select: ['db\.users.a b', 'db?orders.*']
          metadata: {'db?users': {replication-method: LOG_BASED}}
  steps:
  - invoke tap-a
  - {run: select tap-a --json --all, stdout: json}
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          db.users: [a b, id]
          db.orders: [id, total]
        metadata:
          db.users: {replication-method: LOG_BASED}
        fields:
          db.users: {replication_method: LOG_BASED}
      flags: --config --properties
  - run: select tap-a --json --all
    ok: true
    stdout:
      enabled_patterns: [db\.users.a b, 'db?orders.*']
      streams:
      - {stream: db.orders, property: id, selection: automatic}
      - {stream: db.orders, property: total, selection: selected}
      - {stream: db.users, property: a b, selection: selected}
      - {stream: db.users, property: id, selection: automatic}
      - {stream: db.users, property: name, selection: excluded}

- name: no-flag-for-a-catalog
  about: An extractor that discovers, but takes no catalog, is given none.
  files:
    meltano.yml: |
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, capabilities: [discover], select: [users.*]}
        - {name: tap-b, namespace: tap_b, executable: probe-tap}
  steps:
  - invoke tap-a
  - select tap-b --list
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      flags: --config
  - {run: select tap-b --list, ok: false}
