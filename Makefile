PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# cuSPARSE and cuBLAS are large downloads, and of use only with a GPU.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda,peers)
# NVRTC compiles the CUDA kernels in the tests with no GPU, where NVIDIA has wheels for it.
NVRTC := $(if $(filter Linux,$(shell uname)),cuda)
COMMA := ,

.PHONY: demo test test-slow test-all lint check-kernels docs

demo: $(VENV)/.demo
	$(BIN)/tilewright demo

# Many tests start Python anew, and where it may not write bytecode each would compile the source again.
test: TIER := not slow
test-slow: TIER := slow
test test-slow test-all: $(VENV)/.test
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist worksteal -m "$(TIER)"

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-kernels: $(VENV)/.test
	$(BIN)/tilewright check src

# The theme would warn about MkDocs 2, which the extra rules out.
docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: EXTRAS := $(GPU)
$(VENV)/.test: EXTRAS := test,cluster,opencl$(addprefix $(COMMA),$(or $(GPU),$(NVRTC)))
$(VENV)/.lint: EXTRAS := lint
$(VENV)/.docs: EXTRAS := docs
$(VENV)/.demo $(VENV)/.test $(VENV)/.lint $(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(if $(EXTRAS),[$(EXTRAS)])"
	@touch $@
