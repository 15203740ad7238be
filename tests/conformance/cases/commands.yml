# Spellings, exit codes and JSON output of the other commands.

- name: exit-codes
  about: Misuse exits with 2, and any other failure with 1.
  files:
    meltano.yml: &project |
      default_environment: dev
      plugins:
        extractors:
        - {name: tap-a, namespace: tap_a, executable: probe-tap, capabilities: [discover, catalog, state]}
        loaders: [{name: target-a, namespace: target_a, executable: probe-target}]
        utilities:
        - name: tool
          namespace: tool
          executable: probe-util
          commands: {go: first, test: check, test_more: {args: more, description: More}}
      environments: [{name: dev}]
      jobs: [{name: one, tasks: [tap-a target-a]}, {name: plain, tasks: ['tool:go']}]
      schedules:
      - {name: pair, interval: '@daily', extractor: tap-a, loader: target-a, transform: skip, env: {A: b}}
  steps:
  - {run: 'invoke tool:missing', exit_code: true}
  - {run: invoke missing, exit_code: true}
  - {run: run tool:go, exit_code: true, probe: {util: {exit: 3}}}
  - {run: run tool:missing, exit_code: true}
  - {run: run tap-a target-a, exit_code: true, probe: {tap: {exit: 3}}, calls: false}
  - {run: el tap-a, exit_code: true}
  - {run: state clear --force, exit_code: true}
  - {run: state set --force id, exit_code: true}
  - {run: 'state set id {}', exit_code: true}
  - {run: state set --force id --input-file missing.json, exit_code: true}
  - {run: schedule add x --interval @daily, exit_code: true}
  - {run: schedule add x --interval often --job one, exit_code: true}
  - {run: job remove missing, exit_code: true}
  - {run: environment add dev, exit_code: true}
  - {run: invoke tool, exit_code: true}
  expect:
  - {run: 'invoke tool:missing', ok: false, exit_code: 1}
  - {run: invoke missing, ok: false, exit_code: 1}
  - run: run tool:go
    ok: false
    exit_code: 1
    calls:
    - util: tool
      args: [first]
  - {run: 'run tool:missing', ok: false, exit_code: 1}
  - {run: run tap-a target-a, ok: false, exit_code: 1}
  - {run: el tap-a, ok: false, exit_code: 2}
  - {run: state clear --force, ok: false, exit_code: 2}
  - {run: state set --force id, ok: false, exit_code: 1}
  - {run: 'state set id {}', ok: false, exit_code: 1}
  - {run: state set --force id --input-file missing.json, ok: false, exit_code: 2}
  - {run: schedule add x --interval @daily, ok: false, exit_code: 2}
  - {run: schedule add x --interval often --job one, ok: false, exit_code: 1}
  - {run: job remove missing, ok: false, exit_code: 1}
  - {run: environment add dev, ok: false, exit_code: 1}
  - run: invoke tool
    ok: true
    exit_code: 0
    calls:
    - {util: tool}

- name: test
  about: test runs the commands whose names start with test.
  files: {meltano.yml: *project}
  steps:
  - test --all
  - test tool:test_more
  - {run: test tool:go, exit_code: true}
  - {run: test tool, exit_code: true, probe: {util: {fail_on: check}}}
  - test tool:test tool
  expect:
  - run: test --all
    ok: true
    calls:
    - util: tool
      args: [check]
    - util: tool
      args: [more]
  - run: test tool:test_more
    ok: true
    calls:
    - util: tool
      args: [more]
  - run: test tool:go
    ok: true
    exit_code: 0
    calls:
    - util: tool
      args: [first]
  - run: test tool
    ok: false
    exit_code: 1
    calls:
    - util: tool
      args: [check]
    - util: tool
      args: [more]
  - run: test tool:test tool
    ok: true
    calls:
    - util: tool
      args: [check]
    - util: tool
      args: [more]

- name: schedule-without-add
  about: add is what schedule does when no command is named, and the job may come later.
  files: {meltano.yml: *project}
  steps:
  - schedule nightly --job one --interval '0 3 * * *'
  - schedule add later --job two --interval @once
  - job add two --tasks '[[tap-a, target-a], "tool:go"]'
  - schedule set pair --interval @manual --transform only
  - {run: schedule list --format=json, stdout: json}
  - schedule run later
  expect:
  - {run: schedule nightly --job one --interval '0 3 * * *', ok: true}
  - {run: schedule add later --job two --interval @once, ok: true}
  - {run: 'job add two --tasks ''[[tap-a, target-a], "tool:go"]''', ok: true}
  - {run: schedule set pair --interval @manual --transform only, ok: true}
  - run: schedule list --format=json
    ok: true
    stdout:
      schedules:
        job:
        - name: nightly
          interval: 0 3 * * *
          cron_interval: 0 3 * * *
          env: {}
          job:
            name: one
            tasks: [tap-a target-a]
        - name: later
          interval: '@once'
          cron_interval: null
          env: {}
          job:
            name: two
            tasks:
            - [tap-a, target-a]
            - tool:go
        elt:
        - name: pair
          extractor: tap-a
          loader: target-a
          transform: only
          interval: '@manual'
          env: {A: b}
          cron_interval: null
          last_successful_run_ended_at: null
          elt_args: [tap-a, target-a, --transform=only, --state-id=pair]
  - run: schedule run later
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
    - util: tool
      args: [first]

- name: state-export
  about: What is exported can be imported.
  files:
    meltano.yml: *project
    states.json: '{"b": {"completed": {"singer_state": {"x": 1}}, "partial": {"singer_state": {"y": 2}}}}'
  steps:
  - state set --force a '{"singer_state":{"n":1}}'
  - {run: state export, stdout: json}
  - state import states.json
  - {run: state get b --format=PRETTY, stdout: json}
  - {run: state get missing, stdout: json}
  - state copy --force missing c
  - state merge d --from-state-id missing
  - state clear --force missing
  - state set --force --no-validate e '{"singer_state":{"n":1},"other":2}'
  - {run: state get e, stdout: json}
  - {run: state list --pattern 'a*', stdout: lines}
  - state clear --force --all
  - {run: state list, stdout: lines}
  expect:
  - {run: 'state set --force a ''{"singer_state":{"n":1}}''', ok: true}
  - run: state export
    ok: true
    stdout:
      a:
        completed:
          singer_state: {n: 1}
        partial: {}
  - {run: state import states.json, ok: true}
  - run: state get b --format=PRETTY
    ok: true
    stdout:
      singer_state: {x: 1, y: 2}
  - run: state get missing
    ok: true
    stdout: {}
  - {run: state copy --force missing c, ok: false}
  - {run: state merge d --from-state-id missing, ok: false}
  - {run: state clear --force missing, ok: true}
  - {run: 'state set --force --no-validate e ''{"singer_state":{"n":1},"other":2}''', ok: true}
  - run: state get e
    ok: true
    stdout:
      singer_state: {n: 1}
      other: 2
  - run: state list --pattern 'a*'
    ok: true
    stdout: [a]
  - {run: state clear --force --all, ok: true}
  - run: state list
    ok: true
    stdout: []

- name: print-var-and-dump
  about: A variable that is not set is printed as None.
  files: {meltano.yml: *project}
  steps:
  - {run: invoke --print-var UNSET --print-var MELTANO_ENVIRONMENT tool, stdout: lines}
  - {run: invoke --print-var MELTANO_ENVIRONMENT --dump=config tap-a, stdout: lines}
  - {run: --no-environment invoke --print-var MELTANO_ENVIRONMENT tool, stdout: lines}
  - invoke tool -- --flag
  - invoke tool:go --help
  - {run: el tap-a target-a --dump=state --state-id=none, stdout: json}
  expect:
  - run: invoke --print-var UNSET --print-var MELTANO_ENVIRONMENT tool
    ok: true
    calls:
    - {util: tool}
    stdout: [MELTANO_ENVIRONMENT=dev, UNSET=None]
  - run: invoke --print-var MELTANO_ENVIRONMENT --dump=config tap-a
    ok: true
    stdout: [MELTANO_ENVIRONMENT=dev, '{}']
  - run: --no-environment invoke --print-var MELTANO_ENVIRONMENT tool
    ok: true
    calls:
    - {util: tool}
    stdout: [MELTANO_ENVIRONMENT=]
  - run: invoke tool -- --flag
    ok: true
    calls:
    - util: tool
      args: [--, --flag]
  - run: invoke tool:go --help
    ok: true
    calls:
    - util: tool
      args: [first, --help]
  - {run: el tap-a target-a --dump=state --state-id=none, ok: false}

- name: run-variables
  about: Variables stand in for the options of run.
  watch: [MELTANO_RUN_ID, MELTANO_STATE_ID, MELTANO_JOB_TRIGGER, MELTANO_EXTRACTOR_NAME, MELTANO_LOADER_NAME]
  files: {meltano.yml: *project}
  steps:
  - {run: run one tool:go, env: {MELTANO_RUN_STATE_ID_SUFFIX: x}}
  - {run: run one, env: {MELTANO_RUN_STATE_ID_SUFFIX: x, MELTANO_RUN_FULL_REFRESH: 'true'}}
  - schedule run pair
  - {run: el tap-a target-a --state-id=pair, env: {MELTANO_RUN_TIMEOUT: '5', MELTANO_RUN_STATE_STRATEGY: merge}}
  - {run: state list, stdout: lines}
  expect:
  - run: run one tool:go
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: tap-a,
        MELTANO_LOADER_NAME: null}
    - target: target-a
      config: {}
      flags: --config
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: tap-a,
        MELTANO_LOADER_NAME: target-a}
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
    - util: tool
      args: [first]
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: null,
        MELTANO_LOADER_NAME: null}
  - run: run one
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: tap-a,
        MELTANO_LOADER_NAME: null}
    - target: target-a
      config: {}
      flags: --config
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: tap-a,
        MELTANO_LOADER_NAME: target-a}
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
  - run: schedule run pair
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      flags: --catalog --config
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: tap-a,
        MELTANO_LOADER_NAME: null}
    - target: target-a
      config: {}
      flags: --config
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: tap-a,
        MELTANO_LOADER_NAME: target-a}
      records: ['users {"id": 1, "name": 1}', 'orders {"id": 1, "total": 1}']
  - run: el tap-a target-a --state-id=pair
    ok: true
    calls:
    - tap: tap-a
      config: {}
      catalog:
        selected:
          users: [id, name]
          orders: [id, total]
      state:
        bookmarks: {users: 1, orders: 1}
      flags: --catalog --config --state
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: tap-a,
        MELTANO_LOADER_NAME: null}
    - target: target-a
      config: {}
      flags: --config
      env: {MELTANO_RUN_ID: null, MELTANO_STATE_ID: null, MELTANO_JOB_TRIGGER: cli, MELTANO_EXTRACTOR_NAME: tap-a,
        MELTANO_LOADER_NAME: target-a}
      records: ['users {"id": 2, "name": 2}', 'orders {"id": 2, "total": 2}']
  - run: state list
    ok: true
    stdout: ['dev:tap-a-to-target-a:x', pair]

- name: install-options
  about: Commands that run a plugin can stop after installing it.
  files: {meltano.yml: *project}
  steps:
  - select tap-a --list --only-install
  - config test tap-a --only-install
  - run --only-install one
  - invoke --only-install tool
  - invoke --no-install tool
  - el --dry tap-a target-a
  expect:
  - {run: select tap-a --list --only-install, ok: true}
  - {run: config test tap-a --only-install, ok: true}
  - {run: run --only-install one, ok: true}
  - {run: invoke --only-install tool, ok: true}
  - run: invoke --no-install tool
    ok: true
    calls:
    - {util: tool}
  - {run: el --dry tap-a target-a, ok: true}
