"""The project's own settings. All of Meltano's are here, since plugins may refer to any."""

from __future__ import annotations

from meltano_dagster.project.setting import Kind, Setting

LOG_LEVELS = ("debug", "info", "warning", "error", "critical", "disabled")
LOG_FORMATS = ("colored", "uncolored", "json", "key_value", "plain")

PROJECT_SETTINGS = (
    Setting("default_environment"),
    Setting("send_anonymous_usage_stats", Kind.BOOLEAN, True),
    Setting("disable_tracking", Kind.BOOLEAN),
    Setting("project_id"),
    Setting(
        "database_uri", default="sqlite:///$MELTANO_SYS_DIR_ROOT/meltano.db", env_specific=True
    ),
    Setting("database_max_retries", Kind.INTEGER, 3),
    Setting("database_retry_timeout", Kind.INTEGER, 5),
    Setting("project_readonly", Kind.BOOLEAN, False, env_specific=True),
    Setting("hub_api_root"),
    Setting("hub_url", default="https://hub.meltano.com"),
    Setting("hub_url_auth", sensitive=True),
    Setting("elt.buffer_size", Kind.INTEGER, 104_857_600),
    Setting("python"),
    Setting("auto_install", Kind.BOOLEAN, True),
    Setting("state_backend.uri", default="systemdb", env_specific=True),
    Setting("state_backend.lock_timeout_seconds", Kind.INTEGER, 10, env_specific=True),
    Setting("state_backend.lock_retry_seconds", Kind.INTEGER, 1, env_specific=True),
    Setting("state_backend.azure.connection_string", sensitive=True),
    Setting("state_backend.azure.storage_account_url", env_specific=True),
    Setting("state_backend.gcs.application_credentials", sensitive=True),
    Setting("state_backend.gcs.application_credentials_path", env_specific=True),
    Setting("state_backend.gcs.application_credentials_json", sensitive=True),
    Setting("state_backend.s3.aws_access_key_id", sensitive=True),
    Setting("state_backend.s3.aws_secret_access_key", sensitive=True),
    Setting("state_backend.s3.endpoint_url", env_specific=True),
    Setting("cli.log_level", Kind.OPTIONS, "info", options=LOG_LEVELS, env_specific=True),
    Setting("cli.log_config", default="logging.yaml"),
    Setting("cli.log_format", Kind.OPTIONS, "colored", options=LOG_FORMATS),
    Setting("cli.disable_version_check", Kind.BOOLEAN, False),
    Setting("snowplow.collector_endpoints", Kind.ARRAY),
    Setting("venv.backend", Kind.OPTIONS, "uv", options=("virtualenv", "uv")),
    Setting("experimental", Kind.BOOLEAN, False),
    Setting("ff.strict_env_var_mode", Kind.BOOLEAN, False),
    Setting("ff.plugin_locks_required", Kind.BOOLEAN, False),
)
