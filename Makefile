PYTHON ?= python3
BIN := .venv/bin
# With this set, each of the tests' many processes would compile the packages again.
unexport PYTHONDONTWRITEBYTECODE
LOWEST ?= .venv/lowest
PYTEST := pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all lowest install lint format generated docs study bench scale traffic frozen coordinator topology flower soak

demo: install
	$(BIN)/auxfed demo

test: install
	$(BIN)/$(PYTEST) -m "not slow"

# Adds the clusters, and the full products of algorithms, engines and features.
test-all: install
	$(BIN)/$(PYTEST) $(ARGS)

# The tests, with each of pyproject.toml's lower bounds. It downloads about 3 GB, and isn't in CI.
# The two generators stay as they are pinned, since tests compare their output with our files.
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install uv
	$(LOWEST)/bin/uv pip compile --python $(LOWEST) --resolution lowest-direct --no-deps \
		--extra datasets --extra flower --extra language --extra tensorboard pyproject.toml > $(LOWEST)/bounds.txt
	grep -E '^(grafana.foundation.sdk|grpcio-tools)==' constraints.txt >> $(LOWEST)/bounds.txt
	$(LOWEST)/bin/uv pip install --python $(LOWEST) --compile-bytecode \
		--constraint $(LOWEST)/bounds.txt --editable '.[dev]'
	$(LOWEST)/bin/$(PYTEST) $(ARGS)

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

lint: install docs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

generated: install
	$(BIN)/python -m grpc_tools.protoc -Iserver --python_out=server --pyi_out=server \
		--grpc_python_out=server auxfed/control/v1/control.proto
	$(BIN)/python docker/grafana/dashboard.py > docker/grafana/dashboards/auxfed.json
	$(BIN)/python -m auxfed.preparation.compatibility > docs/combine-features.md
	$(BIN)/python -m doctools.reference
	$(BIN)/python -m doctools.results

# It fails on a broken link, and on a page that the index doesn't list.
docs: install
	$(BIN)/python -m doctools.site

# Runs experiments/NAME.yaml, and stores its table for docs/results.md.
study: install
	$(BIN)/auxfed sweep experiments/$(NAME).yaml $(ARGS) --out runs/$(NAME)
	$(BIN)/auxfed report runs/$(NAME) --out experiments/summaries/$(subst /,-,$(NAME)).md

bench: install
	$(BIN)/python benchmarks/compare.py $(ARGS)

scale: install
	$(BIN)/python benchmarks/scale.py $(ARGS)

traffic: install
	$(BIN)/python benchmarks/traffic.py

frozen: install
	$(BIN)/python benchmarks/frozen.py

coordinator: install
	$(BIN)/python benchmarks/coordinator.py $(ARGS)

topology: install
	$(BIN)/python benchmarks/topology.py $(ARGS)

flower: install
	$(BIN)/python benchmarks/flower.py $(ARGS)

soak: install
	$(BIN)/python benchmarks/soak.py $(ARGS)
