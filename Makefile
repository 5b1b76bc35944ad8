# Each target makes the environment if need be. Set VENV to use one of your own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
TREE := build/tree

.PHONY: demo test lint bench
demo: $(VENV)/.installed
	$(BIN)/python examples/handoff.py

test: $(VENV)/.installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

bench: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/run.py

# mypy and import-linter do not follow the mapping of folders to packages, so they get a tree of links that does.
lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TREE) && mkdir -p $(TREE)
	cp -rs $(CURDIR)/flydsl $(TREE)/flydsl
	cp -rs $(CURDIR)/lowering $(CURDIR)/runtime $(TREE)/flydsl/
	cp -rs $(CURDIR)/kernels_src $(TREE)/flydsl/kernels
	cd $(TREE) && $(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache flydsl
	cd $(TREE) && $(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# This keeps the torch that an environment of your own has, such as ROCm's.
$(VENV)/.benchmarks: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@
