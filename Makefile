# Each target sets up what it needs, in $(VENV). Choose an interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
OLD_STACK = .venv-pangeo-forge

.PHONY: demo test test-slow test-pangeo-forge lint bench constraints

demo: $(VENV)/.package
	$(BIN)/beam-io demo

test: $(VENV)/.tests
	$(BIN)/python -m pytest -q -n 3 -m "not slow"

# Tests that install packages, start other runners, measure memory, or take the corpus the long way.
test-slow: $(VENV)/.tests
	$(BIN)/python -m pytest -q -n 2 -m slow

# Beside pangeo-forge's last release, which needs Python 3.11 and zarr 2.
test-pangeo-forge: $(OLD_STACK)/.ready
	$(OLD_STACK)/bin/python -m pytest -q tests/old_stack

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck deploy/template.sh .ci/run

bench: $(VENV)/.tests $(OLD_STACK)/.ready
	$(INSTALL) --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m benchmarks --pangeo-forge $(OLD_STACK)/bin/python $(BENCH)

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--no-header pyproject.toml > constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

$(VENV)/.package: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(VENV)/.tests: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --editable ".[test,lint]"
	touch $@ $(VENV)/.package

$(OLD_STACK)/.ready: pyproject.toml tests/old_stack/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --no-python-downloads --python $(or $(PYTHON311),3.11) $(OLD_STACK)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(OLD_STACK)/bin/python --editable . \
		--requirement tests/old_stack/requirements.txt
	touch $@
