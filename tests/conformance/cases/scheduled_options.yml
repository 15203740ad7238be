# The options of a run that a schedule's `env` drives.

- name: full-refresh-and-suffix
  about: A schedule's env starts its job from scratch, or keeps its state under a suffix.
  files:
    meltano.yml: &project |
      default_environment: dev
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, capabilities: [state]}
        loaders:
        - {name: target-a, namespace: target_a, executable: probe-target}
      environments: [{name: dev}]
      jobs: [{name: load, tasks: [tap-a target-a]}]
      schedules:
      - {name: plain, interval: '@daily', job: load}
      - {name: refresh, interval: '@daily', job: load, env: {MELTANO_RUN_FULL_REFRESH: 'true'}}
      - {name: resume, interval: '@daily', job: load, env: {MELTANO_RUN_FULL_REFRESH: '0'}}
      - {name: blank, interval: '@daily', job: load, env: {MELTANO_RUN_FULL_REFRESH: ''}}
      - {name: eu, interval: '@daily', job: load, env: {MELTANO_RUN_STATE_ID_SUFFIX: eu}}
      - {name: trial, interval: '@daily', job: load, env: {MELTANO_RUN_NO_STATE_UPDATE: 'yes'}}
      - {name: merge, interval: '@daily', job: load, env: {MELTANO_RUN_STATE_STRATEGY: merge}}
      - {name: force, interval: '@daily', job: load, env: {MELTANO_RUN_FORCE: 'on'}}
      - {name: brief, interval: '@daily', job: load, env: {MELTANO_RUN_TIMEOUT: '1'}}
      - {name: never, interval: '@daily', job: load, env: {MELTANO_RUN_TIMEOUT: soon}}
      - {name: unsure, interval: '@daily', job: load, env: {MELTANO_RUN_FULL_REFRESH: maybe}}
      - name: pair
        interval: '@daily'
        extractor: tap-a
        loader: target-a
        transform: skip
        env:
          MELTANO_RUN_FULL_REFRESH: 'true'
          MELTANO_RUN_STATE_ID_SUFFIX: eu
          MELTANO_RUN_NO_STATE_UPDATE: 'true'
          MELTANO_STATE_ID: other
  steps:
  - {run: schedule run plain, calls: false}
  - schedule run refresh
  - schedule run eu
  - {run: state list, stdout: lines}
  expect:
  - {run: schedule run plain, ok: true}
  - run: schedule run refresh
    ok: true
    calls:
    - tap: tap-a
      config: {}
      flags: --config
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
  - run: schedule run eu
    ok: true
    calls:
    - tap: tap-a
      config: {}
      flags: --config
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
  - run: state list
    ok: true
    stdout: ['dev:tap-a-to-target-a', 'dev:tap-a-to-target-a:eu']

- name: between-the-shell-and-the-flags
  about: A schedule's env beats the shell, and yields to a flag.
  files: {meltano.yml: *project}
  steps:
  - {run: schedule run plain, calls: false}
  - {run: schedule run resume, env: {MELTANO_RUN_FULL_REFRESH: 'true'}}
  - {run: schedule run blank, env: {MELTANO_RUN_FULL_REFRESH: 'true'}}
  - schedule run resume --full-refresh
  - {run: schedule run eu --state-id-suffix=us, calls: false}
  - {run: state list, stdout: lines}
  expect:
  - {run: schedule run plain, ok: true}
  - run: schedule run resume
    ok: true
    calls:
    - tap: tap-a
      config: {}
      state:
        bookmarks: {users: 1, orders: 1}
      flags: --config --state
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 2, "name": 2}', 'orders {"id": 2, "total": 2}']
  - run: schedule run blank
    ok: true
    calls:
    - tap: tap-a
      config: {}
      state:
        bookmarks: {users: 2, orders: 2}
      flags: --config --state
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 3, "name": 3}', 'orders {"id": 3, "total": 3}']
  - run: schedule run resume --full-refresh
    ok: true
    calls:
    - tap: tap-a
      config: {}
      flags: --config
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
  - {run: schedule run eu --state-id-suffix=us, ok: true}
  - run: state list
    ok: true
    stdout: ['dev:tap-a-to-target-a', 'dev:tap-a-to-target-a:us']

- name: state-options
  about: A schedule's env keeps a run from saving state, or has it merge.
  files: {meltano.yml: *project}
  steps:
  - {run: schedule run plain, calls: false}
  - {run: schedule run trial, calls: false}
  - {run: schedule run merge, calls: false, probe: {tap: {states: [{bookmarks: {extra: 1}}]}}}
  - {run: 'state get dev:tap-a-to-target-a', stdout: json}
  expect:
  - {run: schedule run plain, ok: true}
  - {run: schedule run trial, ok: true}
  - {run: schedule run merge, ok: true}
  - run: state get dev:tap-a-to-target-a
    ok: true
    stdout:
      singer_state:
        bookmarks: {users: 1, orders: 1, extra: 1}

- name: force
  about: A schedule's env lets it run while another run holds the state ID.
  files: {meltano.yml: *project}
  steps:
  - run: run load
    calls: false
    probe: {tap: {hold: true}}
    during:
    - {run: schedule run plain, calls: false}
    - {run: schedule run force, calls: false}
  - {run: state list, stdout: lines}
  expect:
  - run: run load
    during:
    - {run: schedule run plain, ok: false}
    - {run: schedule run force, ok: true}
    ok: true
  - run: state list
    ok: true
    stdout: ['dev:tap-a-to-target-a']

- name: timeout
  about: A schedule's env limits its run's time.
  files: {meltano.yml: *project}
  steps:
  - {run: schedule run brief, calls: false, probe: {tap: {hold: true}}}
  - {run: schedule run plain --force, calls: false}
  - {run: state list, stdout: lines}
  expect:
  - {run: schedule run brief, ok: false}
  - {run: schedule run plain --force, ok: true}
  - run: state list
    ok: true
    stdout: ['dev:tap-a-to-target-a']

- name: bad-values
  about: A value that its option cannot take stops the schedule before anything starts.
  files: {meltano.yml: *project}
  steps:
  - schedule run never
  - schedule run unsure
  - schedule run plain
  expect:
  - {run: schedule run never, ok: false}
  - {run: schedule run unsure, ok: false}
  - run: schedule run plain
    ok: true
    calls:
    - tap: tap-a
      config: {}
      flags: --config
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']

- name: of-a-pair
  about: A schedule of a pair follows a full refresh, but always saves state under its own name.
  files: {meltano.yml: *project}
  steps:
  - {run: schedule run pair, calls: false}
  - schedule run pair
  - {run: state list, stdout: lines}
  expect:
  - {run: schedule run pair, ok: true}
  - run: schedule run pair
    ok: true
    calls:
    - tap: tap-a
      config: {}
      flags: --config
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
  - run: state list
    ok: true
    stdout: [pair]
