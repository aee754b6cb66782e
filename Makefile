PYTHON ?= python3
BIN := .venv/bin
# The tensors are small, so each worker gets one thread.
SINGLE := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
WORKERS := -n auto --maxprocesses 4 --dist worksteal

.PHONY: verify test lint gpu

# The main job: regenerate reference/ and reports/, then hold the generated code against its sources of truth.
verify: .venv/installed
	$(BIN)/gradproof build
	$(SINGLE) $(BIN)/gradproof check $(WORKERS)

# Everything that CI runs.
test: lint
	$(BIN)/gradproof build --check
	$(SINGLE) $(BIN)/pytest -q $(WORKERS)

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
