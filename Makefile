PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test sweeps lint wheel-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	mkdir -p build
	$(BIN)/nsys-diagnose sample_traces/simulated-data-stall.sqlite sample_traces/simulated-data-stall.ncu.csv -o build/demo.html

test: install
	tests/install-browsers.sh
	$(BIN)/pytest --numprocesses auto

sweeps: install
	$(BIN)/pytest --numprocesses auto benchmarks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel-check: install
	PYTHON=$(abspath $(BIN))/python tests/check-install.sh
