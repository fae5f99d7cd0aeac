PYTHON ?= python3
BIN := .venv/bin
TREE := build/tree
PACKAGES := actors algorithms api bench exports launcher learner protocol shm

.PHONY: setup run bench test test-slow soak lint

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: setup
	$(BIN)/python launch.py $(ARGS)

bench: setup
	$(BIN)/ringrl bench $(ARGS)

# Compiled first, or each of the tests' processes would do it.
test: setup
	$(BIN)/python -m compileall -q core $(PACKAGES)
	$(BIN)/python -c 'import ringrl.launcher.roles'
	$(BIN)/pytest --numprocesses 3 $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow $(ARGS)

soak: setup
	$(BIN)/pytest -m slow -k long_soak $(ARGS)

# mypy and import-linter cannot follow the folder mapping, so they read a tree of links.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TREE) && mkdir -p $(TREE)
	cp -rs "$(CURDIR)/core" $(TREE)/ringrl
	cp -rs $(foreach folder,$(PACKAGES),"$(CURDIR)/$(folder)") $(TREE)/ringrl
	MYPYPATH=$(TREE) $(BIN)/mypy --package ringrl
	$(BIN)/mypy launch.py
	PYTHONPATH=$(TREE) $(BIN)/lint-imports
