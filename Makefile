PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WORKERS ?= --numprocesses 2 --dist worksteal

.PHONY: demo lint quick test gpu install

demo: $(INSTALLED)
	$(BIN)/peerfl run --attack gaussian --byzantine 0.25 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo

quick: lint
	$(BIN)/pytest $(WORKERS) -m 'not slow'

# Compiled first, or under PYTHONDONTWRITEBYTECODE each process that a test starts would do it.
test: lint
	$(BIN)/mypy
	$(BIN)/python -m compileall -q peerfl scripts tests/support
	$(BIN)/pytest $(WORKERS)

# It checks first, since without a GPU the tests would pass on their stand-in.
gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu: this torch sees no GPU")'
	$(BIN)/python -m compileall -q peerfl tests/support
	$(BIN)/pytest $(WORKERS) -rs tests/cuda
	$(BIN)/python -m benchmarks --device cuda --only sketch coding defence training

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
