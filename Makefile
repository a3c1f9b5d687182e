# Each target first makes a virtual environment with what it needs.
# TORCH picks a build, as in: make test TORCH=torch==2.13.0
VENV ?= .venv
TORCH ?= torch
ORDER ?= random
PYTHON := $(VENV)/bin/python

.PHONY: demo test lint test-simgpu test-gpu gpu-check bench soak

demo: $(VENV)/.demo
	$(PYTHON) examples/train_world_model.py

test: $(VENV)/.dev
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# SIMGPU is the folder that holds the emulator's package.
test-simgpu: $(VENV)/.dev
	PYTHONPATH=$(SIMGPU) $(PYTHON) -m pytest -q -rs -n auto --maxprocesses 8 --simgpu=$(ORDER)

test-gpu: $(VENV)/.dev
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --gpu

gpu-check: $(VENV)/.dev $(VENV)/.bench-cuda
	PYTHON=$(PYTHON) bash tests/gpu_check.sh $(STAGES)

bench: $(VENV)/.bench
	$(PYTHON) -m bench

soak: $(VENV)/.dev
	$(PYTHON) tests/support/scenario.py 1000000

$(VENV)/.%: pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q "$(TORCH)" -e ".[$*]"
	touch $@
