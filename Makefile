PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-slow test-versions test-oldest lint docs

demo: $(VENV)/base
	$(BIN)/python -m gmgig_ppl

test: $(VENV)/tools
	$(PYTEST) -m "not slow and not examples"

# The tests that `make test` excludes: long sampler runs, the notebooks and the examples in the docs.
test-slow: $(VENV)/tools
	$(PYTEST) -m "slow or examples"

test-versions: $(VENV)/tools
	$(PYTEST) -m versions

# The same tests, with each dependency at its lower bound in pyproject.toml.
test-oldest: $(VENV)-oldest/tools
	$(VENV)-oldest/bin/python -m pytest -n 2 --dist loadfile -m "versions and not slow"

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds site/. A broken link, anchor or docstring reference is an error.
docs: $(VENV)/tools
	$(BIN)/python -m mkdocs build --strict

$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/tools: $(VENV)/base
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@

$(VENV)-oldest/tools: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	sed -nE 's/^(dask = \[| +)"([a-z-]+)(\[.*\])?>=([0-9.]+)".*/\2==\4/p' $< > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt --editable ".[test]"
	touch $@
