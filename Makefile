PYTHON ?= python3
BIN := .venv/bin

.PHONY: verify test lint gpu

# The main job: regenerate reference/ and reports/, then hold the generated code against its sources of truth.
verify: .venv/installed
	$(BIN)/gradproof build
	$(BIN)/gradproof check -n auto --maxprocesses 4

# Everything that CI runs. Each worker gets one thread, since the tensors are small.
test: lint
	$(BIN)/gradproof build --check
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

.venv/installed: pyproject.toml requirements-dev.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
