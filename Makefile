PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.runtime
	$(BIN)/dataflow demo

test: .venv/.dev
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/functions.py
	$(BIN)/python benchmarks/optimizer.py
	$(BIN)/python benchmarks/monitor.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/worker.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/analyzer.py $(wildcard ../shared/loops/corpus.py)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.runtime
