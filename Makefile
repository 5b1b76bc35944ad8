# Each target makes the environment if need be. Set VENV to use one of your own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

# The programs that `make test` has emulated, and leaves for `make sweep` to assemble.
BACKLOG := build/backlog
TESTED := $(shell find flydsl_command.py flydsl_plugins.py pytest_flydsl.py beside_aiter flydsl lowering runtime kernels_src examples tests -name '*.py' -o -name '*.csv')
# Each worker has a core, on which further threads would only spin.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

# The first process to import a module that has no bytecode leaves it for the others. So does pytest, for each test file.
export PYTHONDONTWRITEBYTECODE :=

ENGINES ?= transformers vllm sglang
MARKERS ?= not sweep

.PHONY: demo test sweep test-engines lint bench
demo: $(VENV)/.installed
	$(BIN)/python examples/handoff.py

test: $(VENV)/.installed
	rm -rf $(BACKLOG)
	$(BIN)/python -m compileall -q flydsl lowering runtime kernels_src
	$(PYTEST) --backlog=$(BACKLOG) -m "not sweep"
	touch $(BACKLOG)/.complete

sweep: $(BACKLOG)/.complete
	$(PYTEST) --backlog=$(BACKLOG) -m sweep

$(BACKLOG)/.complete: $(VENV)/.installed $(TESTED)
	$(MAKE) test

# With -j, the engines are tested side by side.
test-engines: $(ENGINES:%=test-in-%)

test-in-%: build/engines/%/.installed
	OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(<D)/bin/python -m pytest -q --tb=short tests/engines/test_in_$*.py -m "$(MARKERS)"

bench: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/run.py $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package flydsl --module flydsl_command --module flydsl_plugins --module pytest_flydsl
	$(BIN)/lint-imports --no-cache

# pip would compile on one core, and much that is never imported. A few files are for later Pythons, and fail.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests/|/transformers/models/' $(VENV)/lib
	touch $@

# The engines' requirements conflict, so each has an environment. It finds all that it lacks, such as torch, in VENV.
.PRECIOUS: build/engines/%/.installed
build/engines/%/.installed: tests/engines/requirements/%.txt $(VENV)/.installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> $$(echo $(@D)/lib/python*/site-packages)/development.pth
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile --requirement $<
	touch $@

# This keeps the torch that an environment of your own has, such as ROCm's.
$(VENV)/.benchmarks: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@
