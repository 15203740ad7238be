PYTHON ?= python3
BIN := .venv/bin
# Tests often wait for a server or a time limit, so two cores take four workers.
WORKERS ?= 4
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup
EMULATORS := .peers/azurite/installed .peers/fakesnow/installed .peers/bqemulator/installed
EMULATORS_PYTHON := >=3.11,<3.14

export DAGSTER_DISABLE_TELEMETRY := 1
export DBT_SEND_ANONYMOUS_USAGE_STATS := false
export DO_NOT_TRACK := 1
export MELTANO_SEND_ANONYMOUS_USAGE_STATS := false
export RUNTIME__DLTHUB_TELEMETRY := false

.PHONY: install peers demo cluster test quick chaos bench docs lint format constraints

install: .venv/installed  ## Create the development environment.

peers: .peers/meltano/installed $(EMULATORS)  ## Install Meltano, which tests compare us with, and the emulators.

demo: install  ## Run the example through Dagster.
	$(BIN)/meltano-dagster --cwd example prepare
	$(BIN)/python example/demo.py

cluster: install  ## Run a project on two Celery workers. Options: make cluster ARGS=--help
	$(BIN)/python -m example.cluster $(ARGS)

test: install peers  ## Run every test but those that are marked long.
	$(PYTEST) -m "not long"

quick: install  ## Run the tests that are not marked slow.
	$(PYTEST) -m "not slow and not long"

chaos: install peers  ## Run the long tests, and many rounds of the seeded ones.
	CHAOS_ROUNDS=500 MODEL_EXAMPLES=200 CAPTURE_ROUNDS=100 COPY_CHAOS_ROUNDS=60 \
		DIFFERENTIAL_ROUNDS=12 VALUES_ROUNDS=10 MONTHS=3 \
		$(PYTEST) -m "long or seeded" --timeout 3600

bench: install .peers/meltano/installed .peers/dagster-meltano/installed .peers/dlt/installed .peers/sling/installed  ## Time us beside Meltano. Options: make bench ARGS=--help
	$(BIN)/python -m benchmarks $(ARGS)

docs: install  ## Write the references of commands, annotations and refusals from the code.
	$(BIN)/python -m docs.generate

lint: install  ## Check style, types and layers.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install  ## Fix what ruff can fix.
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

constraints: $(BIN)/uv  ## Pin the development environment again.
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --group dev --editable ".[postgres,s3,gcs,azure,celery]"
	touch $@

.peers/meltano/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode "meltano[psycopg2,s3,gcs,azure]==4.4.1"
	touch $@

.peers/azurite/installed:
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) azurite@3.35.0
	touch $@

.peers/fakesnow/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python "$(EMULATORS_PYTHON)" $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) "fakesnow[server]==0.12.1" "snowflake-connector-python<5"
	touch $@

.peers/bqemulator/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python "$(EMULATORS_PYTHON)" $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) "bqemulator==1.4.0" numpy
	touch $@

# Later releases of Sling download their program as they start.
.peers/sling/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) \
		"sling-linux-amd64==1.4.11; platform_machine == 'x86_64'" \
		"sling-linux-arm64==1.4.11; platform_machine == 'aarch64'"
	touch $@

.peers/dlt/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode \
		"dlt[postgres,sql_database,parquet]==1.31.0" numpy
	touch $@

# It needs dagster-shell, whose last release is for Dagster 1.9.
.peers/dagster-meltano/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode \
		"dagster-meltano==1.5.5" "dagster==1.9.*"
	touch $@
