PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
UV := $(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python
NPM := npm install --no-audit --no-fund --ignore-scripts --silent --prefix
FUZZ_TARGETS ?= $$(PYTHONPATH=tests $(BIN)/python fuzz/run.py --list 2>/dev/null)
PYTHONS ?= 3.12 3.13
FUZZ_SECONDS ?= 20

.PHONY: demo test test-full test-pythons soak guest servers sdks test-user test-guest lint bench fuzz clean

demo: $(VENV)/.base
	$(BIN)/immure demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-full: $(VENV)/.test
	$(BIN)/python -m pytest $(ARGS)

# `make test` under each of these, from conda-forge.
test-pythons:
	for version in $(PYTHONS); do \
		test -x build/python$$version/bin/python \
			|| micromamba create --yes --quiet --prefix $(CURDIR)/build/python$$version --channel conda-forge python=$$version; \
		$(MAKE) sdks test PYTHON=$(CURDIR)/build/python$$version/bin/python VENV=build/venv$$version || exit; \
	done

# The long form of tests/strain.
soak: $(VENV)/.test
	$(BIN)/python -m pytest -m slow -raP tests/strain $(ARGS)

# The kernel for the tests of the micro-VM wall, which skip without it.
guest: $(VENV)/.base
	IMMURE_HOME=$(CURDIR)/build $(BIN)/immure image guest

# The MCP servers from npm, for the tests of the gateway, which skip without them.
servers:
	$(NPM) build/servers @modelcontextprotocol/server-filesystem @modelcontextprotocol/server-everything

# The E2B SDKs, for the tests of the server, which skip without them. The newest in JavaScript needs Node 22.
sdks: $(VENV)/.test
	$(UV) --target build/sdks/python-newest --upgrade e2b e2b-code-interpreter
	$(UV) --target build/sdks/python-2.45 'e2b==2.45.*' e2b-code-interpreter
	$(NPM) build/sdks/node-newest e2b@latest @e2b/code-interpreter@latest
	$(NPM) build/sdks/node-2.45 e2b@2.45.0 '@e2b/code-interpreter@<2.8'
	node -e 'process.exit(parseInt(process.versions.node) < 22 | 0)' || test -x build/node/bin/node \
		|| micromamba create --yes --quiet --prefix $(CURDIR)/build/node --channel conda-forge 'nodejs>=22.19'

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

bench: $(VENV)/.test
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
	$(PIP) --editable .
	@touch $@

$(VENV)/.lint: $(VENV)/.base
	$(PIP) --editable '.[lint]'
	@touch $@

# pip takes many minutes to resolve these. It is for where uv, which does not read pip's settings, reaches no index.
$(VENV)/.test: $(VENV)/.base
	$(PIP) uv
	$(UV) --editable '.[test,test-agents,test-server]' \
		|| $(PIP) --editable '.[test,test-agents,test-server]'
	@touch $@

$(VENV)/.fuzz: $(VENV)/.test
	$(PIP) 'atheris>=3'
	@touch $@
