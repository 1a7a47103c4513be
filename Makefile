PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
# NVRTC is large, so the demo fetches it only where there is an NVIDIA GPU.
DEMO_EXTRAS := cpu$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)

.PHONY: demo test sweep lint

demo: $(VENV)/demo-ready
	$(BIN)/python examples/train.py $(ARGS)

test: $(VENV)/test-ready
	$(PYTEST) -m "not sweep" $(ARGS)

sweep: $(VENV)/test-ready
	$(PYTEST) -m sweep $(ARGS)

lint: $(VENV)/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-ready: setup.py | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$(DEMO_EXTRAS)]'
	touch $@

$(VENV)/test-ready: setup.py | $(BIN)/pip
	$(BIN)/pip install -q -e '.[test]'
	touch $@
