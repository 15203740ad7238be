# By heading, each code of the package: first what it means, and then its remedy.
# tests/docs/test_codes.py holds this list to the source, and `make docs` writes refusals.md from it.

Rows are not at [the destination](destinations.md):
  rows-gone: A stream would resume, but its earlier rows are gone. `resync` it, or list its table in `emptied_tables`.
  destination-moved: The loader now points elsewhere. Undo that, `resync`, or pass `--accept-destination`.
  destination-unseen: The loader's settings changed, and the earlier rows cannot be looked for. `resync`, or pass `--accept-destination`.
  rows-lost: The loader did not store all that it was sent. Mend the loader, trigger or key type, and run again.
  unfinished-plugin: A plugin left a process that may have had more to send. Have its script `wait`.
  table-missing: A stream resumes, but seems to have no table. `resync` it if it had rows.
  table-refilled: A stream with no table is loaded from scratch. Nothing is needed.
  would-double: A resync would double a table that has no key. Empty it first.
  table-taken, table-shared: Two extractors or streams would fill one table. Rename one, or list it in `shared_tables`.
  state-unconfirmed: The loader never confirmed the last state, so rows will be read again. Check its version.
  state-ignored: The extractor lacks the `state` capability. Add it.

Tables [differ from their source](verify.md):
  column-altered: The loader changes a column's values. `accept` that, or set another type in the extractor's `schema`.
  column-emptied: Earlier rows have lost a column. `resync`.
  values-differ: Rows were not stored as sent. Remove the rule or trigger, and run `verify --repair`.
  rows-differ: Rows are missing or different. Run `verify --repair`.
  rows-deleted: Rows are gone from the source. Choose with `verify --deleted`.
  keyless-rows-differ, deleted-without-key: A table with no key cannot be mended. Empty it, and `resync`.
  cannot-compare: The loader's tables cannot be read. Use [a loader whose tables can](destinations.md).
  not-compared: Some streams could not be compared. Remove the cause, or name only others.
  repair-unsafe: A table cannot be repaired safely. `resync`.
  deleted-most: Over half of a table would go. Add `--force` if that is right.
  deleted-all: The extractor sent no rows. Check the source, or empty the table yourself.
  deleted-after-filter: A filter may hide rows that still exist. Drop it, or use `--deleted ignore`.
  deleted-in-shared-table: The rows may be another source's. Delete them yourself.
  deleted-without-column: The table has no `_sdc_deleted_at`. Run once with the loader's metadata columns.
  deleted-not-written: No row was marked or removed. Let the loader's role change them.
  log-unavoidable: The extractor can only read the log. Inherit one that reads tables.
  temporary-folder-full: The records do not fit. Free some space, or set `TMPDIR`.

A run would [skip rows](state.md):
  filter-widened: Rows that a filter kept out would stay missing. `resync`, or pass `--accept-changes`.
  loader-changed: Another loader package made these tables. `resync`, or pass `--accept-destination`.
  settings-changed: Settings changed since the last run. `resync` if earlier rows should follow them.
  null-replication-key: Some rows have no replication key. Fill it, or replicate another way.
  refresh-spreads, shards-unsafe, progress-aside: Streams may share a bookmark. Run them together, or set `independent_streams` if they do not.
  no-catalog: The extractor has no catalog to choose or check streams by. Run it whole, or add the `discover` and `catalog` capabilities.
  backfill-overwrites: Each window would replace the others. Use a loader that upserts or appends.

Changes [from a log](change-capture.md) would be lost:
  log-split: Log-based streams share one position. Run all of them, or none.
  slot-taken: The slot serves another state ID. Inherit an extractor with its own slot.
  slot-progress-not-kept: A one-off run would consume the slot. Leave log-based streams out.
  refresh-without-copy: A refresh would load only changes. Set the two settings that it names.
  slot-missing, slot-lost, slot-ahead, bookmark-ahead-of-log, changes-consumed: The slot no longer has the changes since the bookmarks. `resync`.
  partitioned-table: The log names the partitions. Select those, or use another method.
  table-not-in-log: Views, and foreign and unlogged tables, are not logged. Use another method.
  no-replica-identity: The log would lack a changed row's key. Add a primary key or a replica identity.
  change-without-key: A long value or decimal cannot be fetched. Give the table a primary key, and alter keys only in a mapper.
  change-not-completed, slot-not-read: The source did not answer. Run again.
  slot-unprotected: The slot cannot be copied. Do as it says, such as raising `max_replication_slots`.
  slot-behind: The extractor stopped before the last change. If that repeats, raise the settings that it names.
  slot-not-moved, slot-copy-left: The slot was not moved, or its copy dropped. The next run does so.

Personal data could [load in clear](masking.md):
  unmatched, misspelt-name: A key, rule or exclusion matches nothing. Correct it, or list it in `unmatched`.
  renamed: A masked column is gone, and another is new. Mask that, or list the rule in `unmatched`.
  hash-beside: A column passes unchanged beside its hash. Hide the column, or list the rule in `unmatched`.
  cancelled-key: A later key replaces a rule. Repeat the rule there.
  bypassed-rule: A copy has a hidden column in clear. Repeat the rule under the copy.
  misplaced-else: An allow-list lets other columns through. Put `__else__` under its key.
  malformed-map: The SDK does not know a directive. Write it as the message says.
  misplaced-maps: Maps stand outside `config`. Move them to `config.stream_maps`.
  ignored-maps: The plugin would ignore its `stream_maps`. Move them to a mapper.
  unchecked-mapping: A mapper's config cannot be checked. Look at what it loads.
  mapper-failed: A mapper or a rule failed, and its output was not stored. Correct the rule, or watch it in a terminal.
  unmasked-leftovers: Earlier rows keep a column that is now dropped. Run the statement given.
  unset-salt: A salt's variable is empty. Set it.
  excluded-key: An excluded key would still be loaded. Narrow the exclusion, and hash the key.
  misspelt-exclusion: A key that keeps data out is misspelt or misplaced. Correct it.
  excluded-stream: The extractor sends an excluded stream. Drop it with a mapping.
  excluded-input: A rule reads an excluded column. Have the mapping drop it instead.
  flattened-exclusion: Flattening defeats an exclusion. Exclude the whole column, or flatten later.
  batch-unmasked: Batch files cannot be masked. Remove `batch_config`.
  mapping-skipped: A command or task omits a mapping of the pair. Add it, or pass `--skip-mappings`.
  mappings-unknown, unsettled-mappings: Jobs give the pair different mappings. Name them, or set the `mappings` annotation.
  secret-in-config: Dagster has stored a secret in run config. Write `$NAME` instead, change the secret, and delete the run.

The [source has changed](drift.md):
  source-changed: Columns went or changed. Mend what reads them, and `accept`.
  source-grown: Streams or columns are new. Any `resync` that it names fills earlier rows.
  source-lost, stream-lost, key-lost, streams-absent: The catalog lost streams or a key. Check the extractor's config and rights, or `accept`.
  no-streams: Discovery found no stream. Check the extractor's rights.
  no-columns: Discovery found no columns. Mend the path or right, or list the stream in `variable_streams`.
  key-blocked, cannot-block: Something new cannot be held back. `accept` it.
  invalid-record: A record breaks its schema. Correct the source or the `schema` extra, or turn off the loader's `validate_records`.

State cannot be [read or kept](storage.md):
  state-locked: Another run holds the state ID. Wait, or pass `--force`.
  lock-lost: The run lost its lock. Run again.
  state-damaged: The state cannot be read. Use `state rollback`.
  state-not-shared: Runs may not share a disk. Set `database_uri` to PostgreSQL, or set `shared_disk`.
  record-damaged: A record of the ledger cannot be read. Delete it.
  record-too-new: A later release wrote a record. Upgrade.
  state-backend: The backend cannot be used. Check its bucket, URI and credentials.
  database-too-old: An old Meltano made the database. Run `meltano upgrade database` with Meltano 3 or later.
  not-meltanos-database: The database has other tables. Use one that Dagster does not.
  token-not-kept: A new token was not stored. Mend the storage, and authorize again if needed.
  state-not-read, result-not-stored: Dagster misses some state, or a run's result. Mend the storage, and `prepare`.
  history-kept: Old history was not removed. The next run tries again.
  log-not-written: The log is incomplete. Check the rights and room of `.meltano/logs`.

A [plugin](plugins.md) cannot run:
  unlocked: It has no lock file. Run `lock`.
  unpinned: Its packages are not locked. Run `lock --packages`.
  package-lock: Its package lock is stale or damaged. Run `lock --packages --update`.
  installed-elsewhere: It was installed in another folder or machine. Run `install` here.
  variables-too-long: Its variables are too long. Pass long values in files.
  setting: A value does not fit its setting. Correct it.
  unset-variable: A value refers to an unset variable. Set it, or write `\$` for a dollar sign.
  stalled: Nothing moved for `stall_seconds`. Look at the plugin, or raise that.
  run-unfinished: A failed run stored no reason. Read its log, and run again.
  preview-incomplete: A long stream hides later ones from `preview`. Name those.
  preview-of-batches: Batch files cannot be shown. Preview an extractor without `batch_config`.

Assets in [Dagster](dagster.md) and [dbt](dbt.md):
  no-loader: An extractor has no loader. Pair it in a job, or set `loaders`.
  stream-unknown, nothing-loaded, dbt-graph-stale: The assets are out of date. Check `select`, run `prepare`, and reload.
  streams-not-loaded: Some assets' streams did not come. If they are gone, `accept`, and then `prepare`.
  resync-not-selected: A stream to resync is not in the run. Select it.
  misspelt-override: An override names no setting. Correct it, or declare the setting.
  no-partition: The assets are partitioned. Choose a partition.
  window-not-passed: The extractor is not told its partition. Set `backfill`.
  partial-full-refresh: A model would lose its other windows. Choose them all, or unset `DBT_FULL_REFRESH`.
  definitions, definitions-failed: The definitions loaded with a fault, or not at all. Correct what it names.
  discovery: An extractor gave no catalog. Mend it, or give it an empty `loaders`.
  runs-abandoned: Runs lost their process. Launch them again.
  plugin-output: A plugin logged a warning or an error. Read it.
  dbt-adapter-unknown: No profile can be made. Write `profiles.yml`.
  dbt-selects-nothing: No model is selected. Check `select`, `exclude` and the default selector.
  dbt-metadata: The models were built, but lack some metadata. Nothing is needed.
  dbt-secrets-left: Secrets may remain in dbt's log and target folders. Delete them.

Slips in [the project](settings.md):
  project, annotation: A key is unknown, or an annotation is wrong. Correct it.
  undeclared-setting: The plugin has no such setting. Correct the name, or declare it.
  value-not-used: Another value comes first. Unset that.
  select: A pattern matches nothing. Correct it, or put `*.*` before exclusions.
  rules-unused: Catalog rules do nothing without a catalog. Add the `discover` and `catalog` capabilities.
  job, schedule: It names something unknown or out of order, or has a wrong variable. Correct it.
  still-named: Something names what you removed. Edit it.
  left-out: A transform or a bundle's file was passed over. Do as it says, and `add` again.
  file-kept: Your file differs from the bundle's. Remove it to get the bundle's.
  no-environment: No state is kept without an environment. Pass `--environment`, or set `default_environment`.

Findings of `check` alone:
  unreadable, definition: The project, or a plugin's entry or lock file, cannot be read. Correct it.
  interval: Dagster does not take an interval. Write a preset or a cron expression.
  missing-setting: A required setting has no value. Set it.
  mapping, catalog: A mapping, or a catalog file or rule, cannot be used. Correct it.
  secret, dollar-in-secret: The project's files hold a secret, or one that a `$` would alter. Move it to `.env`.
  appends: Rows that are read again would be doubled. Have the loader upsert by a key.
  dbt-project: There is no dbt_project.yml. Add one, or correct its folder.
  unlinked-source: No stream loads a dbt source. Correct its schema or name.
  variant: A variant is assumed. Name it.
  not-checked: Something could not be checked. The note says why.

General codes, for errors that have none of their own:
  invalid: The project or the request is wrong. Correct it, since a retry cannot help.
  plugin-failed: A plugin failed. Read its last lines, and try again.
  not-installed: A plugin is not installed. Run `install`, and check `pip_url` and the network.
  storage-failed: The system database or the state backend failed. Mend it.
  stopped: A signal, a timeout or Dagster stopped the run. Run again.
  failed: Any other error. Do as it says.
