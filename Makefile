# Every target installs what it needs into .venv first. Pass flags as ARGS="...".
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
IPEX_BIN := .venv-ipex/bin
NEWEST_BIN := .venv-newest/bin
EXTRAS := tvm,cuda,onnx,quantization,bench,dev
PYTEST := -m pytest --numprocesses 2 --dist loadfile
# test_gpu.py needs TVM, which IPEX's environment lacks.
CONTRACT := tests/contract --ignore tests/contract/test_gpu.py

.PHONY: demo test test-ipex test-contract test-newest lint bench gpu-check gpu-bundle-check

demo: .venv/installed-tvm
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/installed-all
	$(BIN)/python $(PYTEST) $(ARGS)

# IPEX needs torch 2.8, so it has an environment of its own.
test-ipex: .venv-ipex/installed
	$(IPEX_BIN)/python $(PYTEST) --backend ipex -k "ipex or shared" \
		tests/backends/ipex tests/backends/shared $(CONTRACT) $(ARGS)

# The targets above run only a selection of the contract suite on these two backends.
test-contract: .venv/installed-all .venv-ipex/installed
	$(BIN)/python $(PYTEST) --whole-contract --backend inductor $(CONTRACT) $(ARGS)
	$(IPEX_BIN)/python $(PYTEST) --whole-contract --backend ipex $(CONTRACT) $(ARGS)

# What a plain `pip install` gets today, in a new environment. torch is installed first and then
# held, since a resolver may otherwise choose an old one to suit an extra.
test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	$(NEWEST_BIN)/python -m pip install --no-compile torch
	$(NEWEST_BIN)/python -m pip freeze | grep '^torch==' > .venv-newest/constraints.txt
	$(NEWEST_BIN)/python -m pip install --no-compile --constraint .venv-newest/constraints.txt \
		--editable ".[$(EXTRAS)]"
	$(NEWEST_BIN)/python -c "from accel import machine; print(machine.versions())"
	$(NEWEST_BIN)/python $(PYTEST) $(ARGS)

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

# A bundle of the parts that the simulator can run, away from the checkout and with only PyTorch.
gpu-bundle-check: .venv/installed-all .venv-torch/installed
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(BIN)/python -m scripts.gpu_bundle --target nvidia/nvidia-h100 --out "$$folder/bundle" \
		--python $$($(BIN)/python -c "import sysconfig; print(sysconfig.get_python_version())") \
		--cases tiny -k "stack_of_layers or graph_outlives" && \
	cd "$$folder/bundle" && { "$(CURDIR)/.venv-torch/bin/python" check.py --simulate \
		--only tiny/eager tiny/tvm tiny/tiles contract || { cat gpu-check.json; false; }; }

.venv-torch/installed: constraints.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --no-compile --constraint constraints.txt torch
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-tvm: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[tvm]"
	touch $@

.venv/installed-all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$(EXTRAS)]"
	touch $@ .venv/installed-tvm

.venv-ipex/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-ipex
	grep -v '^torch==' constraints.txt > .venv-ipex/constraints.txt
	$(IPEX_BIN)/python -m pip install --no-compile --constraint .venv-ipex/constraints.txt \
		--editable ".[ipex]" peft pytest pytest-xdist
	touch $@
