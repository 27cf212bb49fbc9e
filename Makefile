PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-full test-user lint bench clean

demo: $(VENV)/.base
	$(BIN)/immure demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-full: $(VENV)/.test
	$(BIN)/python -m pytest $(ARGS)

# As root: the suites that need a kernel, again as an ordinary user with no cgroup.
test-user:
	bash .ci/as-user $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src bench
	$(BIN)/lint-imports

bench: $(VENV)/.base
	@$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf $(VENV) .bench build dist

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "immure needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
