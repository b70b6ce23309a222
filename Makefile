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
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU here")'
	$(PYTHON) -m pytest tests/model/test_gpu.py
	for compile in false true; do \
		PYTHONPATH=.:$$PYTHONPATH $(PYTHON) tools/bench_train.py train.batch_tokens=32768 train.micro_batch_tokens=20000 \
			train.lr=0.0001 train.compile=$$compile --device cuda --preset large --generated --vocabulary 64000 \
			--buckets 2 4 --rounds 5 || exit; \
	done

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
