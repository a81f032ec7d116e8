PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OFFLINE := $(BIN)/python scripts/offline.py

.PHONY: setup demo test test-cluster test-models lint bench

# Everything that needs the network happens here. What follows runs with loopback alone.
setup: $(VENV)/installed
	@$(BIN)/python scripts/fetch_models.py

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable . --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps vllm-omni==0.30.0
	touch $@

demo: setup
	$(OFFLINE) $(BIN)/python examples/tensor_parallel_llm.py

test: setup
	$(OFFLINE) $(BIN)/pytest --ignore tests/on_cluster --ignore tests/models $(ARGS)

test-cluster: setup
	$(OFFLINE) $(BIN)/pytest tests/on_cluster $(ARGS)

test-models: setup
	$(OFFLINE) $(BIN)/pytest tests/models $(ARGS)

bench: setup
	$(OFFLINE) $(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
