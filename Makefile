PYTHON ?= python3
VENV ?= .venv
TORCH_PYTHON ?= $(PYTHON)
TEST_OPTIONS ?= --quick-compile
# These spend their time running, not compiling, so they are compiled as a user's programs are.
LONG_RUNNING := tests/test_real_data.py tests/notebook/test_kernel.py tests/metrics/test_agreement.py
BIN := $(VENV)/bin
INSTALL = $(if $(UV),$(UV) pip install -q --python $(BIN)/python,$(BIN)/python -m pip install -q --no-compile)
# Packages are installed without bytecode, which is quicker. What is used must then be cached on first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo notebooks test test-slow kill-trials lint bench bench-overhead bench-dashboard bench-rules bench-streams

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter lab notebooks

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 -m "not slow" $(TEST_OPTIONS)

test-slow: $(VENV)/.test-slow
	$(BIN)/python -m pip install -q --no-compile "$$(grep ^torch benchmarks/requirements-torch.txt)"
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m slow $(addprefix --ignore=,$(LONG_RUNNING)) $(TEST_OPTIONS)
	$(BIN)/python -m pytest -q -n 2 -m slow $(LONG_RUNNING)

kill-trials: $(VENV)/.test
	$(BIN)/python tests/kill_trials.py 50

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench-overhead: $(VENV)/.demo
	$(BIN)/python -m benchmarks.overhead

bench-dashboard: $(VENV)/.dashboard
	$(BIN)/python -m benchmarks.displays

bench-rules: $(VENV)/.demo
	$(BIN)/python -m benchmarks.rules

# For example: make bench ARGS="--quick --workloads tab cnn"
bench: $(VENV)/.demo $(VENV)-keras/ready .venv-torch/ready
	$(BIN)/python -m benchmarks.compare --keras-python $(VENV)-keras/bin/python \
		--torch-python .venv-torch/bin/python $(ARGS)

bench-streams: $(VENV)-keras/ready
	$(BIN)/python -m benchmarks.streams $(VENV)-keras/bin/python

# The peers live apart from the product. Keras gets the product's own version of JAX.
$(VENV)-keras/ready: benchmarks/requirements-keras.txt $(VENV)/.demo
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install -q -r $< "jax==$$($(BIN)/python -c 'import jax; print(jax.__version__)')"
	touch $@

.venv-torch/ready: benchmarks/requirements-torch.txt
	$(TORCH_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

EXTRAS_test := test,dashboard,export,mlflow,pandas,plot,tensorboard
EXTRAS_test-slow := $(EXTRAS_test),notebooks,test-slow

# A stamp for each extra, so that a target installs only what it needs, once.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$(or $(EXTRAS_$*),$*)]"
	touch $@
