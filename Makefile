# Each target installs what it needs into a local virtual environment, and keeps what is there.
PYTHON ?= python3
VENV ?= .venv
PINS ?= --requirements .ci/pins.txt

BIN := $(VENV)/bin
UV ?= $(BIN)/uv
INSTALL = $(UV) pip install --python $(BIN)/python $(PINS) --editable

CPUS ?= cortex-a53 cortex-a76 cortex-x2 sme haswell
PROGRAMS ?= 25

.PHONY: demo test phone lint bench

demo: $(UV) $(BIN)/python
	$(INSTALL) '.[executorch]'
	$(BIN)/exportslim demo $(ARGS)

test: $(UV) $(BIN)/python
	$(INSTALL) '.[executorch,test]' --group integration
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

# Runs files on emulated processors. tests/phone/setup.sh names the programs that this needs.
phone: $(UV) $(BIN)/python
	$(INSTALL) '.[executorch,test]'
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet $(CPUS:%=--cpu %) $(ARGS) \
		tests/phone tests/backends/xnnpack/test_declarations.py tests/backends/xnnpack/test_processors.py \
		tests/backends/xnnpack/test_algorithms.py::test_a_special_value_reaches_the_outputs_that_it_reaches_in_eager \
		tests/backends/xnnpack/test_algorithms.py::test_no_algorithm_adds_instructions_on_arm
	for cpu in $(CPUS); do \
		OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz --runtime --cpu $$cpu --programs $(PROGRAMS) || exit; \
	done

lint: $(UV) $(BIN)/python
	$(INSTALL) '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Silent, so that standard output is Markdown alone.
bench: $(UV) $(BIN)/python
	@$(INSTALL) '.[executorch,benchmarks]' --group integration
	@$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
