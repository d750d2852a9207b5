PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint lock

demo: $(VENV)/.installed
	$(BIN)/zkcred demo

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Pins the newest versions that pyproject.toml allows. What torch needs for CUDA follows from its pin.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet --upgrade pip
	build/lock/bin/pip install --quiet --group dev ".[torch,onnx,gguf,llm,flower,nvflare]"
	build/lock/bin/pip freeze --exclude zkcred | grep -Ev '^(nvidia-|cuda-|triton)' | sed 's/+cpu$$//' > requirements-dev.txt

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
