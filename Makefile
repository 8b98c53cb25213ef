PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-pretrained check bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[torch,mindspore,hf,dev]'
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py --plot docs/images/loss_curves.svg

test: setup
	$(BIN)/python -m pytest -q

# Downloads SmolLM2-135M (270 MB) and compares with transformers.
test-pretrained: setup
	$(BIN)/python -m pytest -q tests_pretrained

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
