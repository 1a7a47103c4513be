PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# NVRTC is large, so the demo fetches it only where there is an NVIDIA GPU.
DEMO_EXTRAS := cpu$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)

.PHONY: demo test lint

demo: $(VENV)/demo-ready
	$(BIN)/python examples/train.py $(ARGS)

test: $(VENV)/test-ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/test-ready
	$(BIN)/ruff check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-ready: setup.py | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$(DEMO_EXTRAS)]'
	touch $@

$(VENV)/test-ready: setup.py | $(BIN)/pip
	$(BIN)/pip install -q -e '.[test]'
	touch $@
