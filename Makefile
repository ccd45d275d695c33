PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-gpu deploy-env label-env

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/ready
	$(BIN)/mskmri demo

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile  # tiny networks gain little from a second thread

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/python -m pip install --quiet --no-deps openvino  # its dependencies are NumPy and its telemetry
	$(BIN)/python -m benchmarks.speed

bench-gpu: .venv/ready
	$(BIN)/python -m benchmarks.gpu

deploy-env: .venv/ready
	$(BIN)/mskmri install deploy

label-env: .venv/ready
	$(BIN)/mskmri install label
