# Each target makes the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: serve test test-all lint kernels

serve: .venv/installed
	$(BIN)/rayllm serve configs/smollm2.yaml

test: kernels
	$(PYTEST) -m "not slow"

test-all: kernels
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiles only the files that have changed.
kernels: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
