# Each target sets up what it needs, in $(VENV). Choose an interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python
OLD_STACK = .venv-pangeo-forge
OLDEST = .venv-oldest
NEWEST = .venv-newest
MINIO = .tools/minio/bin
GO_TOOLS = .tools/bin
AZURITE = .tools/azurite/node_modules/.bin
# Python compiles each module once, when it is first imported. Compiling all of them takes minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow faults test-pangeo-forge test-oldest test-newest lint bench bench-quick constraints

demo: $(VENV)/.package
	rm -rf $(VENV)/demo
	$(BIN)/beam-io demo --keep $(VENV)/demo

test: $(VENV)/.tests
	$(BIN)/python -m pytest -q -n 3 -m "not slow"

# Tests that install packages, start other runners, measure memory or read the corpus, and
# further cases of the quick tests.
test-slow: $(VENV)/.tests
	$(BIN)/python -m pytest -q -n 2 -m slow

# Seeded schedules of faults. SEEDS=1234 replays one, and prints its storage calls.
SEEDS ?= 0-9999
PROCESSES ?= 2
faults: $(VENV)/.tests
	PYTHONHASHSEED=0 $(BIN)/python -m tests.faults $(SEEDS) --processes $(PROCESSES)

# Beside pangeo-forge's last release, which needs Python 3.11 and zarr 2.
test-pangeo-forge: $(OLD_STACK)/.ready
	$(OLD_STACK)/bin/python -m pytest -q tests/old_stack

# The demo in the environment $(1), and its netCDF files once more into Icechunk.
define demo_in
	rm -rf $(1)/demo
	$(1)/bin/beam-io demo --keep $(1)/demo
	$(1)/bin/beam-io netcdf $(1)/demo/climate --target $(1)/demo/repository --icechunk
	$(1)/bin/beam-io verify $(1)/demo/repository
endef

# On the oldest libraries that the writers accept.
test-oldest: $(OLDEST)/.ready
	$(call demo_in,$(OLDEST))

# On the newest that pyproject.toml allows today, whatever constraints.txt pins.
test-newest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --no-python-downloads --python $(BIN)/python $(NEWEST)
	$(BIN)/uv pip install --quiet --python $(NEWEST)/bin/python --upgrade --editable ".[icechunk,report]"
	$(call demo_in,$(NEWEST))

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint deploy/Dockerfile
	$(BIN)/shellcheck deploy/template.sh .ci/run

# No tool is timed while it compiles. Some libraries ship files that are not valid Python.
bench bench-quick: export PATH := $(CURDIR)/$(MINIO):$(CURDIR)/$(GO_TOOLS):$(PATH)
bench-quick: FORM = --quick
bench: $(if $(shell command -v fake-gcs-server),,$(GO_TOOLS)/fake-gcs-server)
bench bench-quick: $(VENV)/.tests $(OLD_STACK)/.ready $(if $(shell command -v minio),,$(MINIO)/minio)
	$(INSTALL) --constraint constraints.txt --editable ".[bench]"
	-$(BIN)/python -m compileall -qq -j 0 beam_io $(VENV)/lib
	-$(OLD_STACK)/bin/python -m compileall -qq -j 0 $(OLD_STACK)/lib
	$(BIN)/python -m benchmarks --pangeo-forge $(OLD_STACK)/bin/python $(FORM) $(BENCH)

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--no-header pyproject.toml > constraints.txt

$(MINIO)/minio:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/minio" --channel conda-forge minio-server

$(GO_TOOLS)/fake-gcs-server:
	GOBIN="$(CURDIR)/$(GO_TOOLS)" go install github.com/fsouza/fake-gcs-server@v1.56.1

# Later versions need a newer Node.js than 20.
$(AZURITE)/azurite-blob:
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix .tools/azurite azurite@3.35.0

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

$(VENV)/.package: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --editable ".[report]"
	touch $@

$(VENV)/.tests: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --editable ".[test,lint]"
	touch $@ $(VENV)/.package

$(OLDEST)/.ready: pyproject.toml tests/oldest.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --no-python-downloads --python $(or $(PYTHON311),3.11) $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST)/bin/python --resolution lowest-direct \
		--editable ".[icechunk,report]" --requirement tests/oldest.txt
	touch $@

$(OLD_STACK)/.ready: pyproject.toml tests/old_stack/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --no-python-downloads --python $(or $(PYTHON311),3.11) $(OLD_STACK)
	$(BIN)/uv pip install --quiet --python $(OLD_STACK)/bin/python --editable . \
		--requirement tests/old_stack/requirements.txt
	touch $@
