PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test install lint format generated bench scale traffic frozen gpu-bench soak

demo: install
	$(BIN)/auxfed run

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

lint: install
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

bench: install
	$(BIN)/python benchmarks/compare.py $(ARGS)

scale: install
	$(BIN)/python benchmarks/scale.py $(ARGS)

traffic: install
	$(BIN)/python benchmarks/traffic.py

frozen: install
	$(BIN)/python benchmarks/frozen.py

gpu-bench: install
	$(BIN)/python benchmarks/gpu.py $(ARGS)

soak: install
	$(BIN)/python benchmarks/soak.py $(ARGS)
