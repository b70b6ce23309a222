PYTHON ?= python3
BIN := .venv/bin
PYTEST := tools/isolated $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-all lint gpu-check

demo: .venv/installed
	$(BIN)/polymt demo

test: lint
	$(PYTEST) -m 'not slow'

test-slow: .venv/installed
	$(PYTEST) -m slow

test-all: test test-slow

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# In the current environment, since a GPU's build of torch is the user's to choose.
gpu-check:
	PYTHONPATH=.:$$PYTHONPATH tools/isolated $(PYTHON) tools/gpu_check.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
