PYTHON ?= python3
BIN := .venv/bin
# CUDA 13 needs driver 580, and has dropped GPUs below compute capability 7.5.
CUDA_EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')
GPU := $(CUDA_EXTRA)
COMMA := ,
TORCH ?= torch==2.13.0
# So that the first job already has the compiled kernels.
COMPILE := PRECOND_KERNELS=compiled $(BIN)/precond precondition -q --device cpu sample_data/layers.h5
# The tests import only a small part of these packages, and Python compiles that as it goes.
INSTALL_FOR_TESTS := $(BIN)/pip install -q --no-compile
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

.PHONY: install install-torch kernels demo test test-torch test-gpu gpu-report lint bench

install: .venv/installed-$(GPU)

install-torch: .venv/installed-torch-$(GPU)

kernels: .venv/installed-dev-$(GPU)
	$(COMPILE)

demo: install
	mkdir -p build
	$(BIN)/precond precondition sample_data/distilgpt2_block3_residual.npy --eigs -o build/demo.h5 --force
	$(BIN)/precond verify sample_data/distilgpt2_block3_residual.npy build/demo.h5
	$(BIN)/precond hessian "(1 - w1*w2)^2"

test: kernels
	$(PYTEST) --ignore tests/torch

test-torch: install-torch kernels
	$(PYTEST) tests/torch

test-gpu: install-torch kernels
	$(BIN)/pytest -q -m gpu --require-gpu

gpu-report: install-torch
	$(BIN)/python -m tests.gpu_report

lint: .venv/installed-dev-$(GPU)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peers are large downloads, so only the benchmark installs them.
bench: install-torch kernels
	$(BIN)/pip install -q scikit-learn pyhessian $(if $(GPU),"jax[$(GPU)]")
	$(BIN)/python -m tests.benchmarks $(BENCH)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-$(GPU): pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[fast,plot$(if $(GPU),$(COMMA)$(GPU))]"
	$(COMPILE)
	touch $@

.venv/installed-dev-$(GPU): pyproject.toml | $(BIN)/python
	$(INSTALL_FOR_TESTS) -e ".[dev$(if $(GPU),$(COMMA)$(GPU))]"
	touch $@

.venv/installed-torch-$(GPU): .venv/installed-dev-$(GPU)
	$(INSTALL_FOR_TESTS) "$(TORCH)" accelerate lightning transformers
	touch $@
