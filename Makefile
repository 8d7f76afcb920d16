# Each target makes the virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip is told to compile nothing, so Python has to keep the bytecode of what it does import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-programs lint docs bench
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/python examples/dqn_cartpole.py $(ARGS)

PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
# XLA's older code generator compiles up to three times as fast. A process cannot change generators,
# and rounding must be tested on the one that users get, so the whole suite takes two passes.
OLDER_GENERATOR := --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true

# Tests that run whole programs: scripts, pages, long loops, and processes that get killed.
PROGRAMS := tests/examples tests/sharding/test_training.py \
  $(patsubst %,tests/test_%.py,benchmarks docs scale types) \
  $(patsubst %,tests/storage/test_%.py,buckets checkpoint_faults concurrency processes)
test: WHICH := $(addprefix --ignore=,$(PROGRAMS))
test-programs: WHICH := $(PROGRAMS)

# A second run then compiles nothing. Most of these programs are below both of JAX's thresholds.
test test-programs: export JAX_COMPILATION_CACHE_DIR = $(abspath $(VENV))/compiled
test test-programs: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0
test test-programs: export JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES = -1
test test-programs: $(VENV)/.has-test
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	XLA_FLAGS="$(OLDER_GENERATOR) $$XLA_FLAGS" $(PYTEST) $(WHICH) -m "not optimized"
	$(PYTEST) $(WHICH) -m optimized
endif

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
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
