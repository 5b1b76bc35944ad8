# Each target makes the environment if need be. Set VENV to use one of your own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: demo test lint bench
demo: $(VENV)/.installed
	$(BIN)/python examples/handoff.py

test: $(VENV)/.installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

bench: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/run.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package flydsl
	$(BIN)/lint-imports --no-cache

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# This keeps the torch that an environment of your own has, such as ROCm's.
$(VENV)/.benchmarks: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@
