# Places where we chose to differ from Meltano.

- name: settings-of-the-parents-environment
  about: A child inherits a custom setting that only its parent's entry in the environment has.
  differs: Meltano leaves it out.
  files:
    meltano.yml: |
      default_environment: dev
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap}
        - {name: tap-b, inherit_from: tap-a}
      environments:
      - name: dev
        config: {plugins: {extractors: [{name: tap-a, config: {host: dev}}]}}
  steps: [invoke tap-b]
  expect:
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config: {host: dev}
      flags: --config

- name: dotted-keys-in-a-whole-object
  about: An object that a variable gives whole keeps its dotted keys.
  differs: Meltano drops them.
  files:
    meltano.yml: &tap |
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          capabilities: [discover, catalog]
          settings: [{name: tables, kind: object}, {name: start, kind: date_iso8601}]
  steps:
  - {run: invoke tap-a, env: {TAP_A_TABLES: '{"public.users": 1, "orders": 2}'}}
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {tables: {public.users: 1, orders: 2}}
      catalog: {selected: {users: [id, name], orders: [id, total]}}
      flags: --catalog --config

- name: ambiguous-date
  about: A date whose day and month could be swapped is refused.
  differs: Meltano takes the month first, unless it cannot be one.
  files: {meltano.yml: *tap}
  steps:
  - {run: invoke tap-a, env: {TAP_A_START: 01/02/2024}}
  - {run: invoke tap-a, env: {TAP_A_START: 13/02/2024}}
  expect:
  - {run: invoke tap-a, ok: false}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {start: '2024-02-13T00:00:00'}
      catalog: {selected: {users: [id, name], orders: [id, total]}}
      flags: --catalog --config

- name: bad-line-in-dotenv
  about: A line of .env that cannot be read stops the command.
  differs: Meltano skips the line.
  files: {meltano.yml: *tap}
  steps:
  - invoke tap-a
  - {run: invoke tap-a, files: {.env: "TAP_A_START='2024-01-01\n"}}
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog: {selected: {users: [id, name], orders: [id, total]}}
      flags: --catalog --config
  - {run: invoke tap-a, ok: false}

- name: whole-object-of-a-parent
  about: An object that a variable gives to a parent reaches its child too.
  differs: Meltano gives the child the keys that the variable overrides.
  env: {TAP_A_HEADERS: '{"from": "variable"}'}
  files:
    meltano.yml: |
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          settings: [{name: headers, kind: object}]
          config: {headers: {from: file}}
        - {name: tap-b, inherit_from: tap-a}
  steps: [invoke tap-a, invoke tap-b]
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {headers: {from: variable}}
      flags: --config
  - run: invoke tap-b
    ok: true
    calls:
    - tap: tap-b
      config: {headers: {from: variable}}
      flags: --config

- name: default-that-does-not-fit
  about: A default that does not fit its kind is passed on as it is.
  differs: Meltano crashes.
  files:
    meltano.yml: |
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, settings: [{name: port, kind: integer, value: auto}]}
  steps: [invoke tap-a, {run: invoke tap-a, env: {TAP_A_PORT: '1'}}]
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {port: auto}
      flags: --config
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {port: 1}
      flags: --config

- name: variables-of-a-mapping
  about: A mapping sees the environment's variables, and nothing of the mapping before it.
  differs: Meltano expands the variable to nothing, and passes the first seed to the second mapping.
  files:
    meltano.yml: &mapped |
      default_environment: dev
      environments: [{name: dev, env: {TAG: from-dev}}]
      plugins:
        extractors: [{name: tap-a, namespace: tap_a, executable: probe-tap, capabilities: [state]}]
        loaders: [{name: target-a, namespace: target_a, executable: probe-target}]
        mappers:
        - name: map
          namespace: map
          executable: probe-mapper
          settings: [{name: seed}]
          mappings:
          - {name: first, config: {tag: $TAG, seed: one}}
          - {name: second, config: {tag: two}}
  steps: [run tap-a first second target-a]
  expect:
  - run: run tap-a first second target-a
    ok: true
    calls:
    - {tap: tap-a, config: {}, flags: --config}
    - {mapper: map, config: {seed: one, tag: from-dev}, flags: --config}
    - {mapper: map, config: {tag: two}, flags: --config}
    - target: target-a
      config: {}
      flags: --config
      records:
      - 'users {"id": 1, "name": 1, "via": ["from-dev", "two"]}'
      - 'orders {"id": 1, "total": 1, "via": ["from-dev", "two"]}'

- name: json-that-is-not-state
  about: A line of JSON from the loader that shares no key with the tap's states is not saved.
  differs: Meltano stores it in place of the state.
  files: {meltano.yml: *mapped}
  steps:
  - {run: run tap-a target-a, calls: false, probe: {target: {say: ['{"level": "info", "message": "done"}']}}}
  - {run: 'state get dev:tap-a-to-target-a', stdout: json}
  expect:
  - {run: run tap-a target-a, ok: true}
  - run: state get dev:tap-a-to-target-a
    ok: true
    stdout: {singer_state: {bookmarks: {users: 1, orders: 1}}}

- name: undeclared-secret
  about: config print hides a value that nothing declares, if its name says that it is a secret.
  differs: Meltano prints it.
  files:
    meltano.yml: |
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, config: {password: hunter22, url: 'postgres://me:hunter22@db/x'}}
  steps:
  - {run: config print tap-a, stdout: json}
  - {run: config --unsafe print tap-a, stdout: json}
  expect:
  - run: config print tap-a
    ok: true
    stdout: {password: '*****', url: 'postgres://me:*****@db/x'}
  - run: config --unsafe print tap-a
    ok: true
    stdout: {password: hunter22, url: 'postgres://me:hunter22@db/x'}

- name: null-in-metadata
  about: A null in metadata reaches the catalog as null.
  differs: Meltano turns it into an empty object.
  files:
    meltano.yml: |
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, capabilities: [discover, catalog], metadata: {users: {replication-key: null}}}
  steps: [invoke tap-a]
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected: {users: [id, name], orders: [id, total]}
        metadata: {users: {replication-key: null}}
        fields: {users: {replication_key: null}}
      flags: --catalog --config
