# Each target first makes a virtual environment with what it needs.
# TORCH picks a build, as in: make test TORCH=torch==2.13.0
VENV ?= .venv
TORCH ?= torch
PYTHON := $(VENV)/bin/python

.PHONY: demo test lint test-gpu gpu-check bench soak

demo: $(VENV)/.demo
	$(PYTHON) examples/train_world_model.py

test: $(VENV)/.dev
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

test-gpu: $(VENV)/.dev
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --gpu

gpu-check: $(VENV)/.dev $(VENV)/.bench
	PYTHON=$(PYTHON) bash tests/gpu_check.sh

bench: $(VENV)/.bench
	$(PYTHON) -m bench

soak: $(VENV)/.dev
	$(PYTHON) tests/support/scenario.py 1000000

$(VENV)/.%: pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q "$(TORCH)" -e ".[$*]"
	touch $@
