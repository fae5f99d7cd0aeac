PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable
IS_NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))

.PHONY: setup venv compiled run bench marks test test-extended test-slow test-gpu test-arm soak lint

setup: .venv/ready

# A working .venv is kept, with whatever torch it has. pip is upgraded because old ones are slow.
venv:
ifeq ($(shell $(BIN)/python -c 'import pip; $(IS_NEW_ENOUGH)' 2>/dev/null && echo works),)
	$(if $(shell $(PYTHON) -c '$(IS_NEW_ENOUGH)' 2>/dev/null && echo yes),,$(error ringrl needs \
		Python 3.11 or newer, and $(PYTHON) is not. Name one, as in: make PYTHON=python3.12))
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --upgrade pip
endif

.venv/ready: pyproject.toml constraints.txt | venv
	$(INSTALL) '.[dev]'
	touch $@ .venv/ready-to-run

# This installs ringrl without the development tools.
.venv/ready-to-run: pyproject.toml constraints.txt | venv
	$(INSTALL) .
	touch $@

run: .venv/ready-to-run
	exec $(BIN)/python launch.py $(ARGS)

.venv/ready-%: .venv/ready
	$(INSTALL) '.[$*]'
	touch $@

bench: .venv/ready-bench
	$(BIN)/ringrl bench --parts all $(ARGS)

marks: .venv/ready-dev-slow
	$(BIN)/python -m tools.learning $(ARGS)

# Compiles the kernels once, so that the test processes do not each compile them.
compiled: setup
	$(BIN)/python -m compileall -q src/ringrl/*/
	$(BIN)/python -c 'import ringrl.supervisor.roles'

test: compiled
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

test-extended: compiled
	$(BIN)/pytest --numprocesses 2 -m extended $(ARGS)

test-slow: .venv/ready-dev-slow
	$(BIN)/pytest -m slow $(ARGS)

# This installs nothing: it uses the torch, numpy and numba that a GPU machine has.
test-gpu:
	$(PYTHON) -m tools.gpu $(ARGS)

# This emulates a 64-bit Arm processor. It needs Debian's qemu-user-static and mmdebstrap.
test-arm: .venv/arm/ready
	tools/arm/test .venv/arm $(ARGS)

.venv/arm/ready: tools/arm/setup constraints.txt | venv
	tools/arm/setup .venv/arm
	touch $@

soak: setup
	$(BIN)/pytest -m slow -k long_soak $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package ringrl
	$(BIN)/mypy launch.py tools
	$(BIN)/lint-imports
