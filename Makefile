# Every target installs what it needs into .venv first. Pass flags as ARGS="...".
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test lint bench

demo: .venv/installed-tvm
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/installed-all
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-all
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-tvm: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[tvm]"
	touch $@

.venv/installed-all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[tvm,onnx,bench,dev]"
	touch $@ .venv/installed-tvm
