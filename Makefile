# Each target sets up .venv by itself. `make demo DATA=folder` trains on your own images.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu-check docs

demo: .venv/installed
	$(BIN)/dcfast demo $(if $(value DATA),--data "$$DATA")

# The tests of several ranks are written for CPUs. `make gpu-check` runs those for a GPU.
test: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/pytest bench --benchmark-only

gpu-check: .venv/installed-dev
	$(BIN)/python bench/gpu_check.py $(ARGS)

docs: .venv/installed
	$(BIN)/python -m dcfast.config.reference > docs/settings.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/installed
