# Each target makes the virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as jax==0.11.2.
PINS ?=
BIN := $(VENV)/bin
# pip is told to compile nothing, so Python has to keep the bytecode of what it does import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-programs test-all test-core coverage lint docs bench
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/python examples/dqn_cartpole.py $(ARGS)

RUNNER := $(BIN)/python
PYTEST = $(RUNNER) -m pytest -n 2 --dist worksteal
# XLA's older code generator compiles up to three times as fast. A process cannot change generators,
# and rounding must be tested on the one that users get, so the whole suite takes two passes.
OLDER_GENERATOR := --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true

# The test modules in $(2) that have the marker $(1). Importing the others would take seconds.
marked = $(sort $(shell grep -rl --include='test_*.py' mark.$(1) $(2)))
WHICH := tests
OPTIMIZED = $(call marked,optimized,$(WHICH))
test: OPTIMIZED = $(filter-out tests/examples/%,$(call marked,optimized,tests))
test: ALSO := and not slow
test-programs: ALSO := and slow
# The other modules may import Flax, which the oldest and the newest JAX cannot.
test-core: WHICH = $(call marked,core,tests)
test-core: ALSO := and core
# test-all is test and test-programs in one run, where they share imports and compiled programs.
TESTS := test test-programs test-all test-core

# A second run then compiles nothing. Most of these programs are below both of JAX's thresholds.
$(TESTS): export JAX_COMPILATION_CACHE_DIR = $(abspath $(VENV))/compiled
$(TESTS): export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0
$(TESTS): export JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES = -1
test test-programs test-all: $(VENV)/.has-test
test-core: $(VENV)/.has-core-test
$(TESTS):
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	XLA_FLAGS="$(OLDER_GENERATOR) $$XLA_FLAGS" $(PYTEST) $(WHICH) -m "not optimized $(ALSO)"
	$(PYTEST) $(OPTIMIZED) -m "optimized $(ALSO)"
endif

# Each process writes a file of its own there, whatever its working directory.
coverage: export COVERAGE_FILE = $(abspath $(VENV))/coverage/data
coverage: $(VENV)/.has-test
	rm -rf $(VENV)/coverage
	$(MAKE) test-all RUNNER="$(BIN)/python -m coverage run"
	$(BIN)/python -m coverage combine --quiet
	$(BIN)/python -m coverage report

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]" $(PINS)
	touch $@
