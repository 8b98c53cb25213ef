PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
REPORTS ?= build
# The interpreters of `test-versions`. MindSpore has no builds for the newest.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.15
MINDSPORE_PYTHON ?= python3.12
STACKS ?= $(VENV)/stacks
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -q
# Each worker takes one run of the tests, whose neighbours share their ranks.
WORKERS ?= 2
IN_PARALLEL := --numprocesses $(WORKERS) --dist worksteal
# The tests start a thousand processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test-fast test test-mutants test-portable test-pretrained test-families test-install test-gpu check bench bench-gpu
.PHONY: test-install-torch test-install-mindspore test-launchers test-versions frameworks simulator

setup: $(VENV)/.installed

# The install compiles the C libraries into the source tree.
$(VENV)/.installed: pyproject.toml constraints.txt setup.py $(wildcard csrc/*.* csrc/*/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[torch,mindspore,hf,dev]'
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

test-fast: setup
	$(PYTEST) $(IN_PARALLEL) --fast

test: setup
	$(PYTEST) $(IN_PARALLEL)

test-mutants: setup
	$(BIN)/python -m tests.contract.mutants

# What an install without a compiler runs in place of the C libraries.
test-portable: setup
	HYPER_PARALLEL_CUSTOM_OPS=off $(PYTEST) $(IN_PARALLEL) --fast --no-simulator \
		$(foreach name,ops expert_ops groups collectives,tests/contract/test_$(name).py) \
		tests/transport/test_collectives.py tests/expert_parallel/test_layer.py tests/trainer/test_training.py

test-pretrained: setup
	$(BIN)/python -m pytest -q tests_pretrained

test-launchers: setup
	$(PYTEST) tests_launchers

test-families: setup
	$(BIN)/python -m tests.families.matrix --write

test-install: test-install-torch test-install-mindspore

test-install-torch: setup
	PYTHON=$(BIN)/python bash scripts/check_install.sh torch off $(VENV)/only-torch

test-install-mindspore: setup
	PYTHON=$(BIN)/python bash scripts/check_install.sh mindspore on $(VENV)/only-mindspore

# Every stack runs, whatever becomes of the others.
test-versions: setup
	$(INSTALL) uv
	status=0; check() { $(BIN)/python scripts/check_versions.py "$$@" $(STACKS) || status=1; }; \
		check oldest torch $(OLDEST_PYTHON); check middle torch $(OLDEST_PYTHON); check newest torch $(NEWEST_PYTHON); \
		check oldest mindspore $(OLDEST_PYTHON); check newest mindspore $(MINDSPORE_PYTHON); exit $$status

# Slow steps of `test-install` and `test` that need one core, and so can run beside `setup` and `check`.
frameworks:
	PYTHON=$(PYTHON) bash scripts/check_install.sh torch off $(VENV)/only-torch --framework-only
	PYTHON=$(PYTHON) bash scripts/check_install.sh mindspore on $(VENV)/only-mindspore --framework-only

simulator: setup
	$(BIN)/python -m tests.simulator.build

# These two use the Python that is there, with its own torch.
test-gpu bench-gpu:
	$(PYTHON) scripts/on_gpu.py $(@:-gpu=) --device $(DEVICE) --reports $(REPORTS)

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict hyper_parallel
	$(BIN)/lint-imports
	$(BIN)/python stubs/check.py

bench: setup
	$(INSTALL) mpich mpi4py || echo "The collectives will be measured without MPICH."
	$(BIN)/python -m benchmarks --write
	$(BIN)/python -m benchmarks.modelled --write
	$(BIN)/python -m benchmarks.restarts --write
