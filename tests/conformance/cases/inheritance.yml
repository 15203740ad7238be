# Inheritance, where it meets `env`, environments, objects and lock files.

- name: env-of-a-parent-and-an-environment
  about: A child gets the variables of its parent's entries, in the project and in the environment.
  watch: [A, B, C, D, MELTANO_UTILITY_NAMESPACE, MELTANO_UTILITY_VARIANT]
  files:
    meltano.yml: |
      default_environment: dev
      env: {D: root}
      plugins:
        utilities:
        - {name: base, namespace: base_ns, executable: probe-util, env: {A: parent, B: parent, C: parent, D: parent}}
        - {name: child, inherit_from: base, env: {B: child}}
        - {name: grand-child, inherit_from: child}
      environments:
      - name: dev
        config:
          plugins:
            utilities:
            - {name: base, env: {C: parent-in-dev}}
  steps:
  - invoke grand-child
  - {run: invoke child, env: {A: shell}}
  expect:
  - run: invoke grand-child
    ok: true
    calls:
    - util: grand-child
      env: {A: parent, B: child, C: parent-in-dev, D: root, MELTANO_UTILITY_NAMESPACE: grand_child, MELTANO_UTILITY_VARIANT: default}
  - run: invoke child
    ok: true
    calls:
    - util: child
      env: {A: shell, B: child, C: parent-in-dev, D: root, MELTANO_UTILITY_NAMESPACE: child, MELTANO_UTILITY_VARIANT: default}

- name: variables-of-the-parent
  about: A parent's variables reach its child below the child's own config.
  watch: [TAP_A_HOST, TAP_B_HOST, NS_A_HOST, MELTANO_EXTRACT_HOST]
  env: {TAP_A_HOST: parent-shell, NS_A_PORT: '5'}
  files:
    .env: |
      TAP_A_USER=parent-dotenv
    meltano.yml: |
      plugins:
        extractors:
        - name: tap-a
          namespace: ns_a
          executable: probe-tap
          settings: [{name: host}, {name: port, kind: integer}, {name: user, aliases: [login]}]
        - {name: tap-b, inherit_from: tap-a, config: {host: child}}
  steps:
  - invoke tap-b
  - {run: invoke tap-b, env: {TAP_B_LOGIN: by-alias}}
  - {run: config print tap-b --format=env, stdout: env}
  expect:
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config: {host: child, port: 5, user: parent-dotenv}
      flags: --config
      env: {TAP_A_HOST: child, TAP_B_HOST: child, NS_A_HOST: child, MELTANO_EXTRACT_HOST: child}
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config: {host: child, port: 5, user: by-alias}
      flags: --config
      env: {TAP_A_HOST: child, TAP_B_HOST: child, NS_A_HOST: child, MELTANO_EXTRACT_HOST: child}
  - run: config print tap-b --format=env
    ok: true
    stdout: {TAP_B_HOST: child, TAP_A_HOST: child, NS_A_HOST: child, MELTANO_EXTRACT_HOST: child, TAP_B_PORT: '5',
      TAP_A_PORT: '5', NS_A_PORT: '5', MELTANO_EXTRACT_PORT: '5', TAP_B_USER: parent-dotenv, TAP_A_USER: parent-dotenv,
      NS_A_USER: parent-dotenv, MELTANO_EXTRACT_USER: parent-dotenv}

- name: objects
  about: A child's keys join the keys of its parent's object.
  files:
    meltano.yml: |
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          settings:
          - {name: headers, kind: object, value: {default: 1}}
          - {name: auth.user, value: anonymous}
          - {name: auth.realm}
          config: {headers: {a: 1, deep: {x: 1}}, list: [1, 2], free: {p: 1}}
        - name: tap-b
          inherit_from: tap-a
          config: {headers: {b: 2, deep: {y: 2}}, list: [3], auth: {realm: r}, free: {q: 2}}
        - {name: tap-c, inherit_from: tap-a, config: {headers: {}, list: [], free: {p: null}}}
  steps:
  - invoke tap-b
  - invoke tap-c
  - {run: invoke tap-b, env: {TAP_A_HEADERS: '{"whole": true}'}}
  - {run: invoke tap-b, env: {TAP_B_HEADERS_A: '7', TAP_A_HEADERS_DEEP_X: '8'}}
  expect:
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config:
        headers:
          a: 1
          b: 2
          deep: {x: 1, y: 2}
        auth: {user: anonymous, realm: r}
        list: [3]
        free: {p: 1, q: 2}
      flags: --config
  - run: invoke tap-c
    ok: true
    calls:
    - tap: tap-c
      config:
        headers:
          a: 1
          deep: {x: 1}
        auth: {user: anonymous}
        list: []
        free: {p: 1}
      flags: --config
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config:
        headers:
          a: 1
          b: 2
          deep: {x: 1, y: 2}
        auth: {user: anonymous, realm: r}
        list: [3]
        free: {p: 1, q: 2}
      flags: --config
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config:
        headers:
          a: 7
          b: 2
          deep: {x: 8, y: 2}
        auth: {user: anonymous, realm: r}
        list: [3]
        free: {p: 1, q: 2}
      flags: --config

- name: extras
  about: A child's select replaces its parent's, while metadata joins key by key.
  files:
    meltano.yml: |
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          capabilities: [discover, catalog]
          select: [users.*]
          metadata: {'*': {replication-method: FULL_TABLE}, users: {replication-key: id}}
          schema: {users: {name: {type: [string, 'null']}}}
        - name: tap-b
          inherit_from: tap-a
          select: [orders.*]
          metadata: {orders: {replication-method: INCREMENTAL}}
          schema: {users: {name: {format: email}}}
          use_cached_catalog: false
  steps:
  - invoke tap-b
  - {run: config print tap-b --extras, stdout: json}
  expect:
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config: {}
      catalog:
        selected:
          orders: [id, total]
        metadata:
          users: {replication-method: FULL_TABLE, replication-key: id}
          orders: {replication-method: INCREMENTAL}
        fields:
          users: {replication_method: FULL_TABLE, replication_key: id}
          orders: {replication_method: INCREMENTAL}
        schema:
          users/name:
            type: [string, 'null']
            format: email
      flags: --catalog --config
  - run: config print tap-b --extras
    ok: true
    stdout:
      _log_parser: singer-sdk
      _catalog: null
      _state: null
      _load_schema: tap_b
      _select: [orders.*]
      _metadata:
        '*': {replication-method: FULL_TABLE}
        users: {replication-key: id}
        orders: {replication-method: INCREMENTAL}
      _schema:
        users:
          name:
            type: [string, 'null']
            format: email
      _select_filter: []
      _use_cached_catalog: false
      _metadata.*.replication-method: FULL_TABLE
      _metadata.users.replication-key: id
      _schema.users.name.type: [string, 'null']
      _metadata.orders.replication-method: INCREMENTAL
      _schema.users.name.format: email

- name: from-a-lock-file
  about: Children of a lock file take its variant, its extras and its prefixes.
  watch: [MELTANO_EXTRACTOR_VARIANT, MELTANO_EXTRACTOR_NAMESPACE, TAP_X_HOST, X_NS_HOST, TAP_X__ONE_HOST, MELTANO_EXTRACT__LOAD_SCHEMA, OLD_HOST]
  files:
    plugins/extractors/tap-x--acme.lock: |
      {"plugin_type": "extractors", "name": "tap-x", "namespace": "x_ns", "variant": "acme",
       "executable": "probe-tap", "capabilities": ["discover", "catalog"], "select": ["users.*"],
       "metadata": {"users": {"replication-method": "INCREMENTAL"}},
       "settings": [{"name": "host", "value": "localhost", "env_aliases": ["OLD_HOST"]}]}
    meltano.yml: |
      plugins:
        extractors:
        - {name: tap-x--one, inherit_from: tap-x, variant: acme, metadata: {users: {replication-key: id}}}
        - {name: tap-x--two, inherit_from: tap-x--one, namespace: second}
        - {name: tap-x, variant: acme, config: {host: shadowing}}
        - {name: tap-x--three, inherit_from: tap-x}
  steps:
  - {run: invoke tap-x--one, env: {TAP_X_HOST: ignored, OLD_HOST: ignored}}
  - {run: invoke tap-x--two, env: {SECOND_HOST: by-namespace}}
  - {run: invoke tap-x--three, env: {OLD_HOST: by-alias}}
  expect:
  - run: invoke tap-x--one
    ok: true
    calls:
    - tap: tap-x--one
      config: {host: localhost}
      catalog:
        selected:
          users: [id, name]
        metadata:
          users: {replication-method: INCREMENTAL, replication-key: id}
        fields:
          users: {replication_method: INCREMENTAL, replication_key: id}
      flags: --catalog --config
      env: {MELTANO_EXTRACTOR_VARIANT: acme, MELTANO_EXTRACTOR_NAMESPACE: tap_x__one, TAP_X_HOST: localhost, X_NS_HOST: localhost,
        TAP_X__ONE_HOST: localhost, MELTANO_EXTRACT__LOAD_SCHEMA: tap_x__one, OLD_HOST: localhost}
  - run: invoke tap-x--two
    ok: true
    calls:
    - tap: tap-x--two
      config: {host: by-namespace}
      catalog:
        selected:
          users: [id, name]
        metadata:
          users: {replication-method: INCREMENTAL, replication-key: id}
        fields:
          users: {replication_method: INCREMENTAL, replication_key: id}
      flags: --catalog --config
      env: {MELTANO_EXTRACTOR_VARIANT: acme, MELTANO_EXTRACTOR_NAMESPACE: second, TAP_X_HOST: by-namespace, X_NS_HOST: by-namespace,
        TAP_X__ONE_HOST: by-namespace, MELTANO_EXTRACT__LOAD_SCHEMA: second, OLD_HOST: by-namespace}
  - run: invoke tap-x--three
    ok: true
    calls:
    - tap: tap-x--three
      config: {host: by-alias}
      catalog:
        selected:
          users: [id, name]
        metadata:
          users: {replication-method: INCREMENTAL}
        fields:
          users: {replication_method: INCREMENTAL}
      flags: --catalog --config
      env: {MELTANO_EXTRACTOR_VARIANT: acme, MELTANO_EXTRACTOR_NAMESPACE: tap_x__three, TAP_X_HOST: by-alias, X_NS_HOST: by-alias,
        TAP_X__ONE_HOST: null, MELTANO_EXTRACT__LOAD_SCHEMA: tap_x__three, OLD_HOST: by-alias}

- name: variant-of-a-custom-plugin
  about: The variant that a custom plugin is told.
  watch: [MELTANO_UTILITY_VARIANT]
  files:
    meltano.yml: |
      plugins:
        utilities:
        - {name: one, namespace: one, executable: probe-util}
        - {name: two, namespace: two, executable: probe-util, variant: mine}
        - {name: three, inherit_from: two}
  steps: [invoke one, invoke two, invoke three]
  expect:
  - run: invoke one
    ok: true
    calls:
    - util: one
      env: {MELTANO_UTILITY_VARIANT: default}
  - run: invoke two
    ok: true
    calls:
    - util: two
      env: {MELTANO_UTILITY_VARIANT: mine}
  - run: invoke three
    ok: true
    calls:
    - util: three
      env: {MELTANO_UTILITY_VARIANT: mine}

- name: editing-a-child
  about: Setting and unsetting on a child leaves the parent alone.
  files:
    meltano.yml: |
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          capabilities: [discover, catalog]
          settings: [{name: password, sensitive: true}]
          config: {host: parent, port: 1}
          select: [users.*]
        - {name: tap-b, inherit_from: tap-a}
  steps:
  - config set tap-b port 2
  - {run: config set tap-b password hunter2, find: TAP_B_PASSWORD}
  - config unset tap-b host
  - select tap-b orders total
  - invoke tap-b
  - invoke tap-a
  expect:
  - {run: config set tap-b port 2, ok: true}
  - run: config set tap-b password hunter2
    ok: true
    found_in: [.env]
  - {run: config unset tap-b host, ok: true}
  - {run: select tap-b orders total, ok: true}
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config: {password: hunter2, host: parent, port: 2}
      catalog:
        selected:
          orders: [id, total]
      flags: --catalog --config
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {host: parent, port: 1}
      catalog:
        selected:
          users: [id, name]
      flags: --catalog --config

- name: empty-overrides
  about: An empty list of capabilities overrides the parent's.
  files:
    meltano.yml: |
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, capabilities: [discover, catalog], config: {a: x, b: y, c: 1}}
        - {name: tap-b, inherit_from: tap-a, capabilities: [], config: {a: '', b: $UNSET, c: 0}}
  steps: [invoke tap-b]
  expect:
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config: {a: '', c: 0}
      flags: --config
