# Corners of the project's files, of variables and of pipelines.

- name: old-project
  about: A file from Meltano 1 loads, with keys and kinds that have since gone.
  watch: [TAP_A_SECRET, LEGACY_HOST, TAP_A_ON]
  files:
    meltano.yml: |
      version: 1
      discovery_url: false
      ui: {bind_port: 5000}
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          label: A
          capabilities: [properties, discover, state]
          settings_group_validation: [[host]]
          settings:
          - {name: host, env: LEGACY_HOST, placeholder: x, protected: true}
          - {name: secret, kind: hidden, value: hush}
          - {name: 'on', kind: boolean, env_aliases: ['!OFF']}
          config: {host: h}
        loaders:
        - {name: target-a, namespace: target_a, executable: probe-target, dialect: pg, target_schema: $TARGET_A_SCHEMA, config: {schema: $MELTANO_EXTRACT__LOAD_SCHEMA}}
      schedules:
      - {name: old, extractor: tap-a, loader: target-a, transform: skip, interval: '@hourly', start_date: 2020-01-01 00:00:00}
  steps:
  - {run: schedule run old, env: {'OFF': 'true'}}
  - {run: config print target-a --extras, stdout: json}
  - {run: schedule run old --full-refresh --select users}
  expect:
  - run: schedule run old
    ok: true
    calls:
    - tap: tap-a
      config: {host: h, secret: hush, 'on': false}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --config --properties
      env: {TAP_A_SECRET: hush, LEGACY_HOST: h, TAP_A_ON: 'false'}
    - target: target-a
      config: {schema: tap_a}
      flags: --config
      env: {TAP_A_SECRET: hush, LEGACY_HOST: h, TAP_A_ON: 'false'}
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
  - run: config print target-a --extras
    ok: true
    stdout: {_log_parser: singer-sdk, _dialect: pg, _target_schema: null}
  - run: schedule run old --full-refresh --select users
    ok: true
    calls:
    - tap: tap-a
      config: {host: h, secret: hush}
      catalog:
        selected:
          users: [id, name]
      flags: --config --properties
      env: {TAP_A_SECRET: hush, LEGACY_HOST: h, TAP_A_ON: null}
    - target: target-a
      config: {schema: tap_a}
      flags: --config
      env: {TAP_A_SECRET: hush, LEGACY_HOST: h, TAP_A_ON: null}
      records: ['users {"id": 1, "name": 1}']

- name: dotenv-and-expansion
  about: What .env holds sets the environment and settings, and can be referred to.
  watch: [A, B, C, EMPTY, NUMBER, TRUTH, MELTANO_ENVIRONMENT]
  files:
    .env: |
      MELTANO_ENVIRONMENT=prod
      A=file
      B=${A}-${SHELL_ONLY}-${MISSING:-fallback}
      EMPTY=
      TAP_A_BLANK=
      TAP_A_ROOT=${MELTANO_PROJECT_ROOT}/x
    meltano.yml: |
      default_environment: dev
      env: {NUMBER: 1.50, TRUTH: true}
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          config: {a: $A, b: $B, blank: x, root: x, empty: $EMPTY, list: [$EMPTY], number: $NUMBER, own: $TAP_A_A, $A: key}
      environments:
      - name: dev
      - {name: prod, env: {C: $A-prod}}
  steps:
  - {run: invoke tap-a, env: {SHELL_ONLY: shell}}
  - {run: invoke tap-a, env: {A: shell, MELTANO_ENVIRONMENT: ''}}
  - {run: config print tap-a, stdout: json}
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        a: file
        b: file-shell-fallback
        blank: ''
        root: /x
        list: ['']
        number: '1.5'
        $A: key
      flags: --config
      env: {A: file, B: file-shell-fallback, C: file-prod, EMPTY: '', NUMBER: '1.5', TRUTH: 'True', MELTANO_ENVIRONMENT: prod}
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        a: shell
        b: file--fallback
        blank: ''
        root: /x
        list: ['']
        number: '1.5'
        $A: key
      flags: --config
      env: {A: shell, B: file--fallback, C: null, EMPTY: '', NUMBER: '1.5', TRUTH: 'True', MELTANO_ENVIRONMENT: dev}
  - run: config print tap-a
    ok: true
    stdout:
      a: file
      b: file--fallback
      blank: ''
      root: /x
      list: ['']
      number: '1.5'
      $A: key

- name: numbers-and-dates
  about: Numbers and dates keep their spelling where a plugin can tell.
  watch: [TAP_A_FLOAT, TAP_A_DAY, TAP_A_STAMP, TAP_A_BIG, TAP_A_TEXT_FLAG, TAP_A_LIST, TAP_A_FLAG, TAP_A_HEX, TAP_A_TEXT_LIST, TAP_A_OPTION]
  files:
    meltano.yml: |
      plugins:
        extractors:
        - name: tap-a
          namespace: tap_a
          executable: probe-tap
          settings:
          - {name: text_flag, kind: string}
          - {name: text_list}
          - {name: month, kind: date_iso8601}
          - {name: short, kind: date_iso8601}
          - {name: compact, kind: date_iso8601}
          - {name: offset, kind: date_iso8601}
          - {name: flag, kind: boolean}
          - {name: option, kind: options, options: [{label: a, value: 1}, {label: b, value: true}]}
          - {name: whole, kind: integer}
          config:
            float: 1.10
            exponent: 1e3
            big: 123456789012345678901234567890
            hex: 0x1F
            day: 2024-01-02
            stamp: 2024-01-02 03:04:05.5
            text_flag: true
            text_list: [a, {b: null}]
            list: [2024-01-02, é, 1.0]
            month: March 5, 2021
            short: 2024-01-02T03:04
            compact: '20240102'
            offset: '2024-01-02T03:04:05+0100'
            flag: 1
            option: 1
            whole: 1.5
            block: |
              two
              lines
  steps: [invoke tap-a]
  expect:
  - run: invoke tap-a
    ok: true
    calls:
    - tap: tap-a
      config:
        text_flag: true
        text_list:
        - a
        - {b: null}
        month: '2021-03-05T00:00:00'
        short: '2024-01-02T03:04:00'
        compact: '20240102'
        offset: '2024-01-02T03:04:05+01:00'
        flag: 1
        option: 1
        whole: 1.5
        float: 1.1
        exponent: 1000.0
        big: 123456789012345678901234567890
        hex: 31
        day: '2024-01-02'
        stamp: '2024-01-02T03:04:05.500000'
        list: ['2024-01-02', é, 1.0]
        block: 'two

          lines

          '
      flags: --config
      env: {TAP_A_FLOAT: '1.1', TAP_A_DAY: '2024-01-02', TAP_A_STAMP: '2024-01-02T03:04:05.500000', TAP_A_BIG: '123456789012345678901234567890',
        TAP_A_TEXT_FLAG: 'True', TAP_A_LIST: '["2024-01-02", "\u00e9", 1.0]', TAP_A_FLAG: '1', TAP_A_HEX: '31', TAP_A_TEXT_LIST: '[''a'',
          {''b'': None}]', TAP_A_OPTION: '1'}

- name: included-files
  about: Included files bring environments, jobs and schedules, which are edited where they are.
  watch: [A, B]
  files:
    meltano.yml: |
      include_paths: [./parts/**/*.yml, ./missing/*.yml]
      default_environment: dev
      env: {A: main}
    parts/plugins.yml: |
      plugins:
        utilities: [{name: tool, namespace: tool, executable: probe-util, commands: {go: first}}]
    parts/deep/rest.yml: |
      env: {A: included, B: included}
      environments: [{name: dev}]
      jobs: [{name: one, tasks: [tool]}]
      schedules: [{name: often, job: one, interval: '@hourly'}]
  steps:
  - {run: 'job set one --tasks tool:go', find: 'tool:go'}
  - {run: schedule set often --interval @weekly, find: weekly}
  - {run: --environment dev config set tool key value, find: value}
  - {run: environment add prod, find: prod}
  - {run: schedule run often, cwd: parts}
  expect:
  - run: job set one --tasks tool:go
    ok: true
    found_in: [parts/deep/rest.yml]
  - run: schedule set often --interval @weekly
    ok: true
    found_in: [parts/deep/rest.yml]
  - run: --environment dev config set tool key value
    ok: true
    found_in: [parts/deep/rest.yml]
  - run: environment add prod
    ok: true
    found_in: [meltano.yml]
  - run: schedule run often
    ok: true
    calls:
    - util: tool
      args: [first]
      env: {A: included, B: included}
      cwd: <root>/parts

- name: told-about-the-pipeline
  about: A loader is told of the extractor, and an extractor is told nothing of the loader.
  watch: [MELTANO_EXTRACT_HOST, TAP_A_HOST, MELTANO_LOAD_SCHEMA, MELTANO_LOAD__DIALECT, MELTANO_EXTRACT__SELECT, MELTANO_EXTRACT__SELECT_FILTER, MELTANO_EXTRACTOR_VARIANT, TAP_ENV]
  files:
    meltano.yml: &pair |
      default_environment: dev
      environments: [{name: dev, state_id_suffix: $SUFFIX}]
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, capabilities: [discover, catalog, state], config: {host: h, to: $MELTANO_LOADER_NAME}, env: {TAP_ENV: x}}
        loaders:
        - {name: target-a, namespace: target_a, executable: probe-target, config: {schema: $MELTANO_EXTRACT_HOST, from: $TAP_ENV}}
        - {name: target-b, inherit_from: target-a}
        utilities: [{name: tool, namespace: tool, executable: probe-util, commands: {go: 'first "$A b" \$A ${A}x', other: {executable: probe-dbt}}}]
  steps:
  - run tap-a target-b tool
  - el tap-a target-a --exclude orders --state-id x
  - {run: state list, stdout: lines}
  expect:
  - run: run tap-a target-b tool
    ok: true
    calls:
    - tap: tap-a
      config: {host: h}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config
      env: {MELTANO_EXTRACT_HOST: h, TAP_A_HOST: h, MELTANO_LOAD_SCHEMA: null, MELTANO_LOAD__DIALECT: null, MELTANO_EXTRACT__SELECT: '["*.*"]',
        MELTANO_EXTRACT__SELECT_FILTER: '[]', MELTANO_EXTRACTOR_VARIANT: default, TAP_ENV: x}
    - target: target-b
      config: {schema: h}
      flags: --config
      env: {MELTANO_EXTRACT_HOST: h, TAP_A_HOST: h, MELTANO_LOAD_SCHEMA: h, MELTANO_LOAD__DIALECT: target_b, MELTANO_EXTRACT__SELECT: '["*.*"]',
        MELTANO_EXTRACT__SELECT_FILTER: '[]', MELTANO_EXTRACTOR_VARIANT: default, TAP_ENV: null}
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
    - util: tool
      env: {MELTANO_EXTRACT_HOST: null, TAP_A_HOST: null, MELTANO_LOAD_SCHEMA: null, MELTANO_LOAD__DIALECT: null,
        MELTANO_EXTRACT__SELECT: null, MELTANO_EXTRACT__SELECT_FILTER: null, MELTANO_EXTRACTOR_VARIANT: null, TAP_ENV: null}
  - run: el tap-a target-a --exclude orders --state-id x
    ok: true
    calls:
    - tap: tap-a
      config: {host: h}
      catalog:
        selected:
          users: [id, name]
      flags: --catalog --config
      env: {MELTANO_EXTRACT_HOST: h, TAP_A_HOST: h, MELTANO_LOAD_SCHEMA: null, MELTANO_LOAD__DIALECT: null, MELTANO_EXTRACT__SELECT: '["*.*"]',
        MELTANO_EXTRACT__SELECT_FILTER: '["!orders"]', MELTANO_EXTRACTOR_VARIANT: default, TAP_ENV: x}
    - target: target-a
      config: {schema: h}
      flags: --config
      env: {MELTANO_EXTRACT_HOST: h, TAP_A_HOST: h, MELTANO_LOAD_SCHEMA: h, MELTANO_LOAD__DIALECT: target_a, MELTANO_EXTRACT__SELECT: '["*.*"]',
        MELTANO_EXTRACT__SELECT_FILTER: '["!orders"]', MELTANO_EXTRACTOR_VARIANT: default, TAP_ENV: null}
      records: ['users {"id": 1, "name": 1}']
  - run: state list
    ok: true
    stdout: ['dev:tap-a-to-target-b', x]

- name: commands-and-arguments
  about: A command's words are split and then expanded, and it may have an executable of its own.
  env: {A: one two}
  files: {meltano.yml: *pair}
  steps:
  - invoke tool:go '$A' last
  - invoke tool:other x
  - invoke tap-a --about
  - invoke target-a --about
  - {run: --cwd .. invoke tool, cwd: sub, files: {sub/file: ''}}
  expect:
  - run: invoke tool:go '$A' last
    ok: true
    calls:
    - util: tool
      args: [first, one two b, one two, one twox, $A, last]
  - run: invoke tool:other x
    ok: true
    calls:
    - dbt: null
      args: [x]
  - run: invoke tap-a --about
    ok: true
    calls:
    - tap: tap-a
      config: {host: h}
      flags: --config
      args: [--about]
  - run: invoke target-a --about
    ok: true
    calls:
    - target: target-a
      config: {}
      flags: --config
      args: [--about]
      records: []
  - run: --cwd .. invoke tool
    ok: true
    calls:
    - {util: tool}

- name: state-across-commands
  about: el resumes from the state of run when it is given the same ID.
  files: {meltano.yml: *pair}
  steps:
  - {run: run tap-a target-a, calls: false, env: {SUFFIX: s}}
  - el tap-a target-a --state-id dev:tap-a-to-target-a:s --merge-state
  - {run: 'state merge dev:tap-a-to-target-a:s --input-file s.json', files: {s.json: '{"singer_state": {"bookmarks": {"users": 9}, "n": null}}'}}
  - {run: run --state-id-suffix=s tap-a target-a, probe: {tap: {states: [{}]}}}
  - {run: 'state get dev:tap-a-to-target-a:s', stdout: json}
  - {run: run tap-a target-a tap-a target-a}
  expect:
  - {run: run tap-a target-a, ok: true}
  - run: el tap-a target-a --state-id dev:tap-a-to-target-a:s --merge-state
    ok: true
    calls:
    - tap: tap-a
      config: {host: h}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      state:
        bookmarks: {users: 1, orders: 1}
      flags: --catalog --config --state
    - target: target-a
      config: {schema: h}
      flags: --config
      records: ['users {"id": 2, "name": 2}', 'orders {"id": 2, "total": 2}']
  - {run: 'state merge dev:tap-a-to-target-a:s --input-file s.json', ok: true}
  - run: run --state-id-suffix=s tap-a target-a
    ok: true
    calls:
    - tap: tap-a
      config: {host: h}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      state:
        bookmarks: {users: 9, orders: 2}
        n: null
      flags: --catalog --config --state
    - target: target-a
      config: {schema: h}
      flags: --config
      records: ['users {"id": 10, "name": 10}', 'orders {"id": 3, "total": 3}']
  - run: state get dev:tap-a-to-target-a:s
    ok: true
    stdout:
      singer_state:
        bookmarks: {users: 9, orders: 2}
        n: null
  - run: run tap-a target-a tap-a target-a
    ok: true
    calls:
    - tap: tap-a
      config: {host: h}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config
    - target: target-a
      config: {schema: h}
      flags: --config
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
    - tap: tap-a
      config: {host: h}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      state:
        bookmarks: {users: 1, orders: 1}
      flags: --catalog --config --state
    - target: target-a
      config: {schema: h}
      flags: --config
      records: ['users {"id": 2, "name": 2}', 'orders {"id": 2, "total": 2}']

- name: secrets-in-print
  about: A declared secret is hidden in both formats, and an empty one is shown as empty.
  files:
    meltano.yml: |
      plugins:
        utilities:
        - name: tool
          namespace: tool
          executable: probe-util
          settings: [{name: a.key, sensitive: true}, {name: pin, kind: integer, sensitive: true}, {name: blank, kind: password}, {name: token}, {name: list, kind: array, sensitive: true}]
          config: {a: {key: hunter2}, pin: 1234, blank: '', token: declared-plain, list: [x], multi: "a\nb"}
  steps:
  - {run: config print tool, stdout: json}
  - {run: config print tool --format env, stdout: lines}
  expect:
  - run: config print tool
    ok: true
    stdout: {a.key: '*****', pin: '*****', blank: '', token: declared-plain, list: '*****', multi: 'a

        b'}
  - run: config print tool --format env
    ok: true
    stdout: [MELTANO_UTILIZE_A_KEY='*****', MELTANO_UTILIZE_BLANK='', MELTANO_UTILIZE_LIST='*****', MELTANO_UTILIZE_MULTI='a,
      MELTANO_UTILIZE_PIN='*****', MELTANO_UTILIZE_TOKEN='declared-plain', TOOL_A_KEY='*****', TOOL_BLANK='', TOOL_LIST='*****',
      TOOL_MULTI='a, TOOL_PIN='*****', TOOL_TOKEN='declared-plain', b', b']
