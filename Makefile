# Each target sets up .venv by itself. `make demo DATA=folder` trains on your own images.
PYTHON ?= python3
NEWER_PYTHON ?= 3.12
BIN := .venv/bin
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 8 --dist loadfile
DECODERS := $(addprefix tests/loaders/test_,decode.py scientific_files.py)
SHORT_RUNS := tests/app/test_versions.py
export UV_COMPILE_BYTECODE := 1

.PHONY: demo test test-pretrained test-versions lint bench gpu-check docs

demo: .venv/installed
	$(BIN)/dcfast demo $(if $(value DATA),--data "$$DATA")

# The tests of several ranks are written for CPUs. `make gpu-check` runs those for a GPU.
test: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest $(SIDE_BY_SIDE)

# These download weights, which `make test` never does.
test-pretrained: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest $(SIDE_BY_SIDE) -m pretrained

# The oldest torch: on a newer Python beside the newest of the rest, and beside the oldest of it.
# The two long sweeps of parity, and four ranks, run only in `make test`, to save time.
test-versions: .venv-newer/installed .venv-oldest/installed
	CUDA_VISIBLE_DEVICES= .venv-newer/bin/pytest $(SIDE_BY_SIDE) tests/kernels $(DECODERS) $(SHORT_RUNS) \
		-k "not (sm_80 or sm_100 or gfx942 or test_loss_parity or test_augment_parity or 4-ranks)"
	CUDA_VISIBLE_DEVICES= .venv-oldest/bin/pytest $(SIDE_BY_SIDE) $(DECODERS) $(SHORT_RUNS)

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

# The interpreter of that torch's Triton cannot run under a later NumPy.
.venv-newer/installed: pyproject.toml | .venv/installed-dev
	$(BIN)/uv venv --clear --python $(NEWER_PYTHON) .venv-newer
	$(BIN)/uv pip install --python .venv-newer --editable ".[test]" lightly "torch==2.11.*" "numpy<2.4"
	touch $@

.venv-oldest/installed: pyproject.toml | .venv/installed-dev
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --python .venv-oldest --resolution lowest-direct --editable ".[test]"
	touch $@
