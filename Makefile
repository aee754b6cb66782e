PYTHON ?= python3
BIN := .venv/bin
# The tensors are small, so each worker gets one thread.
SINGLE := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
WORKERS := -n auto --maxprocesses 4 --dist worksteal

# The tests start many processes, which would each compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: verify test lint fresh gpu

# The main job: regenerate reference/ and reports/, then hold the generated code against its sources of truth.
verify: .venv/installed
	$(BIN)/gradproof build
	$(SINGLE) $(BIN)/gradproof check $(WORKERS)

# Everything that CI runs.
test:
	$(MAKE) --jobs 2 lint fresh
	$(SINGLE) $(BIN)/pytest -q $(WORKERS)

fresh: .venv/installed
	$(BIN)/gradproof build --check

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

.venv/installed: pyproject.toml requirements-dev.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
