PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -q

.PHONY: setup demo test-fast test test-mutants test-custom-ops test-pretrained test-install check bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[torch,mindspore,hf,dev]'
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

test-fast: setup
	$(PYTEST) --fast

test: setup
	$(PYTEST)

test-mutants: setup
	$(BIN)/python -m tests.contract.mutants

test-custom-ops: setup
	bash build.sh --in-place --strict on
	$(PYTEST) tests/custom_ops tests/trainer/test_training.py tests/trainer/test_resume.py; \
	status=$$?; bash build.sh --in-place --custom-ops off; exit $$status

test-pretrained: setup
	$(BIN)/python -m pytest -q tests_pretrained

test-install: setup
	PYTHON=$(BIN)/python bash scripts/check_install.sh torch off $(VENV)/only-torch
	PYTHON=$(BIN)/python bash scripts/check_install.sh mindspore on $(VENV)/only-mindspore

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict hyper_parallel
	$(BIN)/lint-imports
	$(BIN)/python stubs/check.py

bench: setup
	$(INSTALL) mpich mpi4py || echo "The collectives will be measured without MPICH."
	$(BIN)/python -m benchmarks --write
