# config set, unset and reset, beyond plain settings of extractors.

- name: utility
  about: A utility's config is flat, with null for what is unset.
  watch: [TOOL_A_B, TOOL_FLAG, TOOL_LIST, TOOL_OBJ, TOOL_OBJ_K, MELTANO_UTILIZE_A_B]
  files:
    meltano.yml: |
      plugins:
        utilities:
        - name: tool
          namespace: tool
          executable: probe-util
          settings:
          - {name: a.b}
          - {name: flag, kind: boolean}
          - {name: list, kind: array}
          - {name: obj, kind: object}
          - {name: unused}
  steps:
  - config set tool a b nested
  - config set tool flag yes
  - config set tool list '["x", 1]'
  - config set tool obj '{"k":"v","deep":{"n":1}}'
  - {run: config print tool, stdout: json}
  - invoke tool
  - config unset tool obj
  - {run: config print tool --format=env, stdout: env}
  expect:
  - {run: config set tool a b nested, ok: true}
  - {run: config set tool flag yes, ok: true}
  - {run: 'config set tool list ''["x", 1]''', ok: true}
  - {run: 'config set tool obj ''{"k":"v","deep":{"n":1}}''', ok: true}
  - run: config print tool
    ok: true
    stdout:
      a.b: nested
      flag: true
      list: [x, 1]
      obj: {k: v, deep.n: 1}
      unused: null
      obj.k: v
      obj.deep.n: 1
  - run: invoke tool
    ok: true
    calls:
    - util: tool
      env: {TOOL_A_B: nested, TOOL_FLAG: 'true', TOOL_LIST: '["x", 1]', TOOL_OBJ: '{"k": "v", "deep.n": 1}', TOOL_OBJ_K: v,
        MELTANO_UTILIZE_A_B: nested}
  - {run: config unset tool obj, ok: true}
  - run: config print tool --format=env
    ok: true
    stdout: {TOOL_A_B: nested, MELTANO_UTILIZE_A_B: nested, TOOL_FLAG: 'true', MELTANO_UTILIZE_FLAG: 'true', TOOL_LIST: '["x",
        1]', MELTANO_UTILIZE_LIST: '["x", 1]'}

- name: objects
  about: An object is set whole or by key, and unset by key.
  files:
    meltano.yml: &tap |
      project_id: one
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          capabilities: [discover, catalog]
          settings:
          - {name: obj, kind: object}
          - {name: keys, kind: object, sensitive: true}
          - {name: count, kind: integer}
          - {name: start, kind: date_iso8601}
          - {name: rate, kind: decimal}
          - {name: password, kind: password}
          config:
            obj: {a: 1, b: 2}
            dotted.key: old
      environments: [{name: dev}]
  steps:
  - config set tap-a obj c 3
  - config set tap-a obj.a 4
  - config unset tap-a obj b
  - config set tap-a dotted key new
  - config set tap-a keys '{"k":"secret"}'
  - invoke tap-a
  - {run: config print tap-a, stdout: json}
  - config set tap-a obj '{"z":1}'
  - config unset tap-a dotted.key
  - {run: config --unsafe print tap-a, stdout: json}
  expect:
  - {run: config set tap-a obj c 3, ok: true}
  - {run: config set tap-a obj.a 4, ok: true}
  - {run: config unset tap-a obj b, ok: true}
  - {run: config set tap-a dotted key new, ok: true}
  - {run: 'config set tap-a keys ''{"k":"secret"}''', ok: true}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        obj: {a: 4, c: '3'}
        keys: {k: secret}
        dotted: {key: new}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config
  - run: config print tap-a
    ok: true
    stdout:
      obj: {a: 4, c: '3'}
      keys: '*****'
      dotted: {key: new}
  - {run: 'config set tap-a obj ''{"z":1}''', ok: true}
  - {run: config unset tap-a dotted.key, ok: true}
  - run: config --unsafe print tap-a
    ok: true
    stdout:
      obj: {z: 1}
      keys: {k: secret}

- name: extras
  about: Extras are set by their names with an underscore.
  files: {meltano.yml: *tap}
  steps:
  - config set tap-a _select '["users.name"]'
  - config set tap-a _metadata users replication-method INCREMENTAL
  - config set tap-a _schema users name type '["string", "null"]'
  - config set tap-a _load_schema raw
  - config set tap-a _use_cached_catalog false
  - {run: config print tap-a --extras, stdout: json}
  - config unset tap-a _metadata
  - config unset tap-a _schema users
  - invoke tap-a
  expect:
  - {run: 'config set tap-a _select ''["users.name"]''', ok: true}
  - {run: config set tap-a _metadata users replication-method INCREMENTAL, ok: true}
  - {run: 'config set tap-a _schema users name type ''["string", "null"]''', ok: true}
  - {run: config set tap-a _load_schema raw, ok: true}
  - {run: config set tap-a _use_cached_catalog false, ok: true}
  - run: config print tap-a --extras
    ok: true
    stdout:
      _log_parser: singer-sdk
      _catalog: null
      _state: null
      _load_schema: raw
      _select: [users.name]
      _metadata:
        users: {replication-method: INCREMENTAL}
      _schema:
        users:
          name: {type: '["string", "null"]'}
      _select_filter: []
      _use_cached_catalog: false
      _metadata.users.replication-method: INCREMENTAL
      _schema.users.name.type: '["string", "null"]'
  - {run: config unset tap-a _metadata, ok: true}
  - {run: config unset tap-a _schema users, ok: true}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        obj: {a: 1, b: 2}
        dotted: {key: old}
      catalog:
        selected:
          users: [id, name]
      flags: --catalog --config

- name: odd-values
  about: Values that look like options, references or nothing.
  files: {meltano.yml: *tap}
  steps:
  - config set tap-a -- count -5
  - config set tap-a empty ''
  - config set tap-a ref '$HOME_DIR/x'
  - config set tap-a truth true
  - config set tap-a nothing null
  - config set tap-a json '{"a":1}'
  - config set tap-a start 2024-01-02
  - config set tap-a 'a\.b' escaped
  - {run: config set tap-a password --from-file value.txt, files: {value.txt: "line one\nline two\n"}}
  - {run: invoke tap-a, env: {HOME_DIR: /h}}
  expect:
  - {run: config set tap-a -- count -5, ok: true}
  - {run: config set tap-a empty '', ok: true}
  - {run: config set tap-a ref '$HOME_DIR/x', ok: true}
  - {run: config set tap-a truth true, ok: true}
  - {run: config set tap-a nothing null, ok: true}
  - {run: 'config set tap-a json ''{"a":1}''', ok: true}
  - {run: config set tap-a start 2024-01-02, ok: true}
  - {run: config set tap-a 'a\.b' escaped, ok: true}
  - {run: config set tap-a password --from-file value.txt, ok: true}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        obj: {a: 1, b: 2}
        count: -5
        start: '2024-01-02'
        password: 'line one

          line two'
        dotted: {key: old}
        empty: ''
        ref: /h/x
        truth: 'true'
        nothing: 'null'
        json: '{"a":1}'
        a.b: escaped
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config

- name: stores
  about: A store can be named, and unset and reset then leave the others alone.
  files: {meltano.yml: *tap}
  steps:
  - config set tap-a --store=db count 1
  - {run: config set tap-a --store=dotenv count 2, find: TAP_A_COUNT}
  - config set tap-a --store=dotenv undeclared 1
  - invoke tap-a
  - config unset tap-a --store=dotenv count
  - config reset tap-a --store=db --yes
  - invoke tap-a
  expect:
  - {run: config set tap-a --store=db count 1, ok: true}
  - run: config set tap-a --store=dotenv count 2
    ok: true
    found_in: [.env]
  - {run: config set tap-a --store=dotenv undeclared 1, ok: false}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        obj: {a: 1, b: 2}
        count: 2
        dotted: {key: old}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config
  - {run: config unset tap-a --store=dotenv count, ok: true}
  - {run: config reset tap-a --store=db --yes, ok: true}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        obj: {a: 1, b: 2}
        dotted: {key: old}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config

- name: in-an-environment
  about: With an environment, unset and reset reach its entry and the plugin's own.
  files: {meltano.yml: *tap}
  steps:
  - --environment=dev config set tap-a obj a 9
  - {run: config set tap-a count 2, env: {MELTANO_ENVIRONMENT: dev}}
  - --environment=dev config set tap-a --store=meltano_yml start 2024-01-01
  - {run: config print tap-a, stdout: json}
  - {run: --environment=dev config print tap-a, stdout: json}
  - --environment=dev config unset tap-a obj a
  - {run: --environment=dev config print tap-a, stdout: json}
  - --environment=dev config reset tap-a --yes
  - {run: --environment=dev config print tap-a, stdout: json}
  expect:
  - {run: --environment=dev config set tap-a obj a 9, ok: true}
  - {run: config set tap-a count 2, ok: true}
  - {run: --environment=dev config set tap-a --store=meltano_yml start 2024-01-01, ok: true}
  - run: config print tap-a
    ok: true
    stdout:
      obj: {a: 1, b: 2}
      dotted: {key: old}
  - run: --environment=dev config print tap-a
    ok: true
    stdout:
      obj: {a: 9, b: 2}
      count: 2
      start: '2024-01-01'
      dotted: {key: old}
  - {run: --environment=dev config unset tap-a obj a, ok: true}
  - run: --environment=dev config print tap-a
    ok: true
    stdout:
      obj: {b: 2}
      count: 2
      start: '2024-01-01'
      dotted: {key: old}
  - {run: --environment=dev config reset tap-a --yes, ok: true}
  - run: --environment=dev config print tap-a
    ok: true
    stdout: {}

- name: read-only
  about: A read-only project keeps settings in the system database, and refuses other edits.
  env: {MELTANO_PROJECT_READONLY: 'true'}
  files: {meltano.yml: *tap}
  steps:
  - {run: config set tap-a password hunter2, find: hunter2}
  - config set tap-a --store=meltano_yml count 1
  - config unset tap-a obj a
  - select tap-a users
  - environment add prod
  - invoke tap-a
  expect:
  - run: config set tap-a password hunter2
    ok: true
    found_in: []
  - {run: config set tap-a --store=meltano_yml count 1, ok: false}
  - {run: config unset tap-a obj a, ok: false}
  - {run: select tap-a users, ok: false}
  - {run: environment add prod, ok: false}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        obj: {a: 1, b: 2}
        password: hunter2
        dotted: {key: old}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config

- name: the-project
  about: The project's own settings are set, printed and passed to plugins.
  watch: [MELTANO_ELT_BUFFER_SIZE, MELTANO_CLI_LOG_LEVEL, MELTANO_DEFAULT_ENVIRONMENT, MELTANO_MY_KEY, MELTANO_ENVIRONMENT, MELTANO_PROJECT_ID, MELTANO_DATABASE_URI, MELTANO_STATE_BACKEND_URI, MELTANO_JOB_TRIGGER]
  files:
    meltano.yml: |
      project_id: one
      my_key: mine
      plugins:
        utilities: [{name: tool, namespace: tool, executable: probe-util}]
      environments: [{name: dev}]
  steps:
  - {run: config set meltano elt.buffer_size 1000, find: buffer_size}
  - {run: config set meltano cli log_level warning, find: warning}
  - config set meltano default_environment dev
  - config set meltano cli.log_level loud
  - invoke tool
  - config unset meltano elt.buffer_size
  - {run: config print meltano --format=env, stdout: env}
  expect:
  - run: config set meltano elt.buffer_size 1000
    ok: true
    found_in: [meltano.yml]
  - run: config set meltano cli log_level warning
    ok: true
    found_in: [.env]
  - {run: config set meltano default_environment dev, ok: true}
  - {run: config set meltano cli.log_level loud, ok: false}
  - run: invoke tool
    ok: true
    calls:
    - util: tool
      env: {MELTANO_ELT_BUFFER_SIZE: '1000', MELTANO_CLI_LOG_LEVEL: warning, MELTANO_DEFAULT_ENVIRONMENT: dev, MELTANO_MY_KEY: null,
        MELTANO_ENVIRONMENT: dev, MELTANO_PROJECT_ID: one, MELTANO_DATABASE_URI: 'sqlite:///<root>/.meltano/meltano.db',
        MELTANO_STATE_BACKEND_URI: systemdb, MELTANO_JOB_TRIGGER: cli}
  - {run: config unset meltano elt.buffer_size, ok: true}
  - run: config print meltano --format=env
    ok: true
    stdout: {MELTANO_DEFAULT_ENVIRONMENT: dev, MELTANO_SEND_ANONYMOUS_USAGE_STATS: 'false', MELTANO_DISABLE_TRACKING: 'true',
      MELTANO_PROJECT_ID: one, MELTANO_DATABASE_URI: 'sqlite:///<root>/.meltano/meltano.db', MELTANO_DATABASE_MAX_RETRIES: '3',
      MELTANO_DATABASE_RETRY_TIMEOUT: '5', MELTANO_PROJECT_READONLY: 'false', MELTANO_HUB_URL: 'http://127.0.0.1:9',
      MELTANO_ELT_BUFFER_SIZE: '104857600', MELTANO_AUTO_INSTALL: 'true', MELTANO_STATE_BACKEND_URI: systemdb, MELTANO_STATE_BACKEND_LOCK_TIMEOUT_SECONDS: '10',
      MELTANO_STATE_BACKEND_LOCK_RETRY_SECONDS: '1', MELTANO_CLI_LOG_LEVEL: warning, MELTANO_CLI_LOG_CONFIG: logging.yaml,
      MELTANO_CLI_LOG_FORMAT: colored, MELTANO_CLI_DISABLE_VERSION_CHECK: 'true', MELTANO_SNOWPLOW_COLLECTOR_ENDPOINTS: '[]',
      MELTANO_VENV_BACKEND: uv, MELTANO_EXPERIMENTAL: 'false', MELTANO_FF_STRICT_ENV_VAR_MODE: 'false', MELTANO_FF_PLUGIN_LOCKS_REQUIRED: 'false'}
