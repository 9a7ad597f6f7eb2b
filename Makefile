PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WORKERS ?= --numprocesses 2 --dist worksteal

.PHONY: demo lint quick test install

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

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
