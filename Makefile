# Each target installs what it needs into a local virtual environment, and keeps what is there.
PYTHON ?= python3
VENV ?= .venv
PINS ?= executorch==1.6.0 torch==2.15.0
BENCH_EXTRAS ?= ethos-u,benchmarks
TEST_EXTRAS ?= test,$(BENCH_EXTRAS)

BIN := $(VENV)/bin
UV ?= $(BIN)/uv
install = $(UV) pip install --python $(BIN)/python $(PINS) --editable '.[$(1)]'

.PHONY: demo test lint bench

demo: $(UV) $(BIN)/python
	$(call install,executorch)
	$(BIN)/exportslim demo $(ARGS)

test: $(UV) $(BIN)/python
	$(call install,$(TEST_EXTRAS))
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 $(ARGS)

lint: $(UV) $(BIN)/python
	$(call install,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Silent, so that standard output is Markdown alone.
bench: $(UV) $(BIN)/python
	@$(call install,$(BENCH_EXTRAS))
	@$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
