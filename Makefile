# Every target installs what it needs into .venv first. Pass flags as ARGS="...".
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test lint bench gpu-check

demo: .venv/installed-tvm
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/installed-all
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-all
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: .venv/installed-all
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
		'gpu-check needs an NVIDIA GPU, and a PyTorch with CUDA in .venv. See docs/gpu.md.')"
	$(BIN)/python -m pytest tests/contract/test_gpu.py
	$(BIN)/python -m benchmarks --sections gpu --steps 20 $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-tvm: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[tvm]"
	touch $@

.venv/installed-all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[tvm,onnx,bench,dev]"
	touch $@ .venv/installed-tvm
