# Mappers and their mappings.

- name: own-config
  about: A mapping replaces its mapper's config, but not defaults or variables.
  watch: [MAP_TAG, MAP_MODE, MELTANO_MAP_TAG, MELTANO_MAP__MAPPING_NAME, MELTANO_MAPPER_NAMESPACE, OWN]
  files:
    meltano.yml: &project |
      default_environment: dev
      plugins:
        extractors: [{name: tap-a, namespace: tap_a, executable: probe-tap}]
        loaders: [{name: target-a, namespace: target_a, executable: probe-target}]
        mappers:
        - name: map
          namespace: map
          executable: probe-mapper
          env: {OWN: mine}
          settings: [{name: mode, value: default}, {name: level, kind: integer}, {name: tag}, {name: zone}]
          config: {mode: own, other: own}
          mappings:
          - {name: first, config: {tag: one, stream_maps: {users: {name: null}}}}
      environments:
      - name: dev
        config: {plugins: {mappers: [{name: map, config: {zone: dev, tag: dev}}]}}
  steps:
  - {run: run tap-a first target-a, env: {MAP_LEVEL: '3'}}
  expect:
  - run: run tap-a first target-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      flags: --config
      env: {MAP_TAG: null, MAP_MODE: null, MELTANO_MAP_TAG: null, MELTANO_MAP__MAPPING_NAME: null, MELTANO_MAPPER_NAMESPACE: null,
        OWN: null}
    - mapper: map
      config:
        mode: default
        level: 3
        tag: one
        zone: dev
        stream_maps:
          users: {name: null}
      flags: --config
      env: {MAP_TAG: dev, MAP_MODE: default, MELTANO_MAP_TAG: dev, MELTANO_MAP__MAPPING_NAME: first, MELTANO_MAPPER_NAMESPACE: map,
        OWN: mine}
    - target: target-a
      config: {}
      flags: --config
      env: {MAP_TAG: dev, MAP_MODE: default, MELTANO_MAP_TAG: dev, MELTANO_MAP__MAPPING_NAME: first, MELTANO_MAPPER_NAMESPACE: map,
        OWN: null}
      records: ['users {"id": 1, "name": 1, "via": ["one"]}', 'orders {"id": 1, "total": 1, "via": ["one"]}']

- name: by-the-name-of-a-mapping
  about: config and invoke take a mapper's name, or the name of one of its mappings.
  files: {meltano.yml: *project}
  steps:
  - {run: config print map, stdout: json}
  - {run: invoke --dump=config first, stdout: json}
  - invoke map
  - invoke first
  expect:
  - run: config print map
    ok: true
    stdout: {mode: own, other: own}
  - run: invoke --dump=config first
    ok: true
    stdout:
      mode: default
      tag: one
      zone: dev
      stream_maps:
        users: {name: null}
  - run: invoke map
    ok: true
    calls:
    - mapper: map
      config: {mode: own, tag: dev, zone: dev, other: own}
      flags: --config
  - run: invoke first
    ok: true
    calls:
    - mapper: map
      config:
        mode: default
        tag: one
        zone: dev
        stream_maps:
          users: {name: null}
      flags: --config

- name: inherited-mapper
  about: A mapper that inherits has mappings of its own, over its parent's config.
  files:
    meltano.yml: |
      default_environment: dev
      environments: [{name: dev}]
      plugins:
        extractors: [{name: tap-a, namespace: tap_a, executable: probe-tap}]
        loaders: [{name: target-a, namespace: target_a, executable: probe-target}]
        mappers:
        - {name: map, namespace: map, executable: probe-mapper, config: {drop: orders}}
        - name: child
          inherit_from: map
          mappings: [{name: second, config: {tag: $TAG}}]
  steps:
  - {run: run tap-a second target-a, env: {TAG: two}}
  expect:
  - run: run tap-a second target-a
    ok: true
    calls:
    - tap: tap-a
      config: {}
      flags: --config
    - mapper: child
      config: {drop: orders, tag: two}
      flags: --config
    - target: target-a
      config: {}
      flags: --config
      records: ['users {"id": 1, "name": 1, "via": ["two"]}']
