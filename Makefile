PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
RAY_VERSIONS ?= 2.44.1 2.51.2 2.61.0
# A command to run the tests and the demo under, such as one that gives them no network.
WRAP ?=

.PHONY: setup demo test test-fast test-slow test-versions lint bench

setup: $(VENV)/.installed

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(WRAP) $(BIN)/raytrack demo $(ARGS)

test: setup
	$(WRAP) $(BIN)/pytest -m 'not slow' $(ARGS)

test-fast: setup
	$(BIN)/pytest -m 'not ray' $(ARGS)

test-slow: setup
	$(WRAP) $(BIN)/pytest -m slow $(ARGS)

# Each Ray goes in a folder of its own, ahead of the environment's on the path.
test-versions: setup
	set -e; for version in $(RAY_VERSIONS); do \
		folder=$(abspath $(VENV))/ray-$$version; \
		[ -d $$folder ] || $(BIN)/pip install --quiet --no-deps --target $$folder ray==$$version; \
		echo "Ray $$version"; \
		PYTHONPATH=$$folder $(WRAP) $(BIN)/pytest tests/tune tests/train $(ARGS); \
	done

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(WRAP) $(BIN)/python -m benchmarks $(ARGS)
