PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test check bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[torch,mindspore,hf,dev]'
	touch $@

test: setup
	$(BIN)/python -m pytest -q

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict hyper_parallel
	$(BIN)/lint-imports
	$(BIN)/python stubs/check.py

# The contract suite where the other framework is not installed: make contracts-torch contracts-mindspore
contracts-%:
	test -x $(VENV)/only-$*/bin/python || $(PYTHON) -m venv $(VENV)/only-$*
	$(VENV)/only-$*/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]' pytest pytest-timeout
	$(VENV)/only-$*/bin/python -m pytest -q tests/contract --backend=$*
