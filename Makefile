PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bench-overhead

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench-overhead: $(VENV)/.demo
	$(BIN)/python -m benchmarks.overhead

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, so that a target installs only what it needs, once.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
