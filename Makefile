PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FUZZ_TARGETS ?= hosts targets rules dns hello addresses
FUZZ_SECONDS ?= 20

.PHONY: demo test test-full guest servers test-user test-guest lint bench fuzz clean

demo: $(VENV)/.base
	$(BIN)/immure demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-full: $(VENV)/.test
	$(BIN)/python -m pytest $(ARGS)

# The kernel for the tests of the micro-VM wall, which skip without it.
guest: $(VENV)/.base
	IMMURE_HOME=$(CURDIR)/build $(BIN)/immure image guest

# The MCP servers from npm, for the tests of the gateway, which skip without them.
servers:
	npm install --prefix build/servers --no-audit --no-fund --ignore-scripts --silent \
		@modelcontextprotocol/server-filesystem @modelcontextprotocol/server-everything

# As root: the suites that need a kernel, again as an ordinary user with no cgroup.
test-user:
	bash .ci/as-user $(ARGS)

# As root on Debian 12: the contract suite in an emulated guest, on Debian's kernel with cgroup v2.
test-guest:
	bash .ci/in-guest $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src bench
	$(BIN)/lint-imports

bench: $(VENV)/.base
	@$(BIN)/python -m bench $(ARGS)

fuzz: $(VENV)/.fuzz
	@for target in $(FUZZ_TARGETS); do \
		echo "== $$target"; \
		PYTHONPATH=tests $(BIN)/python fuzz/run.py $$target -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_final_stats=1 $(ARGS) || exit; \
	done

clean:
	rm -rf $(VENV) .bench build dist

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "immure needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.test: EXTRAS := test,test-agents
$(VENV)/.lint: EXTRAS := lint
$(VENV)/.test $(VENV)/.lint: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$(EXTRAS)]'
	@touch $@

$(VENV)/.fuzz: $(VENV)/.test
	$(BIN)/python -m pip install --quiet --disable-pip-version-check 'atheris>=3'
	@touch $@
