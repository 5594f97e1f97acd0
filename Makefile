PYTHON ?= python3
BIN := .venv/bin
PEERS ?= .peers

.PHONY: demo test test-quick test-lowest test-tensors lint bench bench-tensors bench-peers

demo: .venv/.runtime
	$(BIN)/dataflow demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# The core, without other processes, compilers or generated programs.
QUICK := analysis graph ops passes values runtime frontend/tracing scheduler/test_propagator.py \
	frontend/conversion/test_python_semantics.py test_primitives.py test_structure.py

test-quick: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(addprefix tests/,$(QUICK))

# A sample of the tests, with the oldest release that pyproject.toml allows of each dependency.
LOWEST := .venv/lowest
AT_LOWEST := runtime/test_session.py runtime/test_streaming.py scheduler/test_concurrency.py \
	scheduler/test_events.py scheduler/test_standard_logging.py views/test_monitor.py \
	worker/test_commands.py test_extras.py

test-lowest: .venv/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--requirements pyproject.toml $(addprefix --extra ,dask metrics native onnx scipy tensorflow)
	$(BIN)/uv pip install --quiet --python $(LOWEST) pytest pytest-asyncio pytest-xdist
	PYTHONPATH=. $(LOWEST)/bin/pytest --numprocesses 2 --dist worksteal \
		$(addprefix tests/,$(AT_LOWEST))

# PyTorch, JAX and CuPy are large, so they get an environment of their own.
TENSORS := .venv/tensors

test-tensors: $(TENSORS)/.installed
	$(TENSORS)/bin/python -c "import jax, torch"
	$(TENSORS)/bin/pytest --numprocesses 2 --dist worksteal tests/tensors

bench-tensors: $(TENSORS)/.installed
	$(TENSORS)/bin/python benchmarks/tensors.py

$(TENSORS)/.installed: tests/tensors/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(TENSORS)
	$(TENSORS)/bin/python -m pip install --quiet --requirement $< --editable .
	touch $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/fixed_costs.py
	$(BIN)/python benchmarks/functions.py
	$(BIN)/python benchmarks/observed.py
	$(BIN)/python benchmarks/native.py
	$(BIN)/python benchmarks/optimizer.py
	$(BIN)/python benchmarks/monitor.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/worker.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/onnx_models.py
	$(BIN)/python benchmarks/analyzer.py $(wildcard ../shared/loops/corpus.py)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.runtime

bench-peers: $(PEERS)/.installed
	PYTHONPATH=benchmarks $(PEERS)/bin/python -m peers.compare $(wildcard ../shared/real/data) \
		--chart docs/peers.svg
ifneq ($(wildcard ../shared/npbench),)
	PYTHONPATH=benchmarks $(PEERS)/bin/python -m peers.npbench ../shared/npbench \
		--chart docs/npbench.svg
endif

$(PEERS)/.installed: benchmarks/peers/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $< --editable .
	touch $@
