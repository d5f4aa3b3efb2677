PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
RAY_VERSIONS ?= 2.44.1 2.51.2 2.61.0
# A command to run the tests and the demo under, such as one that gives them no network.
WRAP ?=
CORE_TESTS = $(addprefix tests/,engine metrics passk policy scheduling steering store)

.PHONY: setup servers verl deepspeed demo test test-with-ray test-without-ray test-fast test-engine test-other-core test-slow test-stacks test-versions test-lowest test-gpu referee lint docs bench

setup: $(VENV)/.installed
servers: $(VENV)/s3/bin/weed $(VENV)/azure/node_modules/.bin/azurite-blob
verl: $(VENV)/verl/.installed
deepspeed: $(VENV)/deepspeed/.installed

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The servers that stand in for S3 and Azure. The tests of a store skip without its server.
$(VENV)/s3/bin/weed: | $(VENV)/.installed
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(VENV))/s3 --channel conda-forge seaweedfs=4.18; \
	else echo "There is no micromamba to install SeaweedFS with, so the tests on S3 will skip."; fi

$(VENV)/azure/node_modules/.bin/azurite-blob: | $(VENV)/.installed
	if command -v npm >/dev/null; then \
		npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(VENV)/azure azurite@3.35.0; \
	else echo "There is no npm to install Azurite with, so the tests on Azure will skip."; fi

# verl's own requirements would bring vLLM and older versions of ours. Its tests put this folder on their path.
$(VENV)/verl/.installed: tests/verl/requirements.txt | $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

# DeepSpeed compiles an op at its first use, with g++ and ninja. That is done here, as it takes minutes.
$(VENV)/deepspeed/.installed: tests/stacks/requirements.txt | $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	DS_ACCELERATOR=cpu PYTHONPATH=$(abspath $(@D)) TORCH_EXTENSIONS_DIR=$(abspath $(@D))/ops \
		$(BIN)/python -c 'from deepspeed.comm.torch import build_shm_op; build_shm_op()'
	touch $@

demo: setup
	$(WRAP) $(BIN)/raytrack demo $(ARGS)

# The tests through Ray mostly wait, so the others run beside them. Either half may select no test, which is pytest's 5.
test: setup servers verl
	$(MAKE) --no-print-directory --jobs 2 --keep-going test-with-ray test-without-ray

test-with-ray:
	$(WRAP) $(BIN)/pytest -m 'ray and not slow' $(ARGS) || [ $$? = 5 ]

test-without-ray:
	$(WRAP) nice $(BIN)/pytest -m 'not ray and not slow' $(ARGS) || [ $$? = 5 ]

test-fast: setup
	$(MAKE) --no-print-directory --jobs 2 --keep-going test-engine test-other-core

test-engine:
	$(WRAP) $(BIN)/pytest -m 'not ray and not slow' tests/engine $(ARGS) || [ $$? = 5 ]

test-other-core:
	$(WRAP) $(BIN)/pytest -m 'not ray and not slow' --ignore tests/store/test_stores.py \
		$(filter-out tests/engine,$(CORE_TESTS)) $(ARGS) || [ $$? = 5 ]

referee: setup servers deepspeed
	$(WRAP) $(BIN)/python -m tests.referee --jobs 2 $(ARGS)

test-slow: setup servers verl
	$(WRAP) $(BIN)/pytest -m 'slow and not stacks' $(ARGS)

# DeepSpeed, FSDP2 and verl's further setups on CPUs, and vLLM if it is installed.
test-stacks: setup servers verl deepspeed
	$(WRAP) $(BIN)/pytest -m 'stacks and not cuda' $(ARGS)

# Each Ray goes in a folder of its own, ahead of the environment's on the path.
test-versions: setup
	set -e; for version in $(RAY_VERSIONS); do \
		folder=$(abspath $(VENV))/ray-$$version; \
		[ -d $$folder ] || $(BIN)/pip install --quiet --no-deps --target $$folder ray==$$version; \
		echo "Ray $$version"; \
		PYTHONPATH=$$folder $(WRAP) $(BIN)/pytest tests/tune tests/session tests/integrations/wandb $(ARGS); \
	done

# The lowest version of each requirement in setup.cfg, but for torch, whose old builds bring gigabytes of CUDA.
LOWEST ?= $(VENV)/lowest
LOWEST_PINS = $(shell sed -n '/^install_requires/,/^$$/{/torch/d;s/ *\(.*\)>=\([^,]*\).*/"\1==\2"/p;}' setup.cfg)

$(LOWEST)/.installed: setup.cfg
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet $(LOWEST_PINS) codetiming duckdb greenlet hypothesis pytest pytest-timeout
	touch $@

test-lowest: $(LOWEST)/.installed
	$(WRAP) $(LOWEST)/bin/pytest -m 'not ray and not slow' --ignore tests/scheduling/test_replay.py \
		$(CORE_TESTS) tests/cli tests/test_package.py $(ARGS)

# The CUDA tests, the stacks on real devices, and the GPU benchmarks. The last lines are a table for docs/benchmarks.md.
test-gpu: setup deepspeed
	$(WRAP) $(BIN)/python -m benchmarks.gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python docs/make_api.py

bench: setup servers
	PATH=$(abspath $(VENV))/s3/bin:$$PATH $(WRAP) $(BIN)/python -m benchmarks $(ARGS)
