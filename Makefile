PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint test-pretrained bench

demo: $(VENV)/.base
	$(BIN)/python examples/make_model.py build/demo
	$(BIN)/tilecast compile build/demo/model.onnx -o build/demo/model.tcm
	$(BIN)/tilecast run build/demo/model.tcm --input @build/demo/input.npy --expected_output @build/demo/expected.npy
	$(BIN)/tilecast profile build/demo/model.tcm --input @build/demo/input.npy --trace build/demo/trace.json

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-pretrained: $(VENV)/.dev
	$(BIN)/pytest -m pretrained

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
	touch $@

# Without its dependencies, OpenVINO comes without its telemetry.
$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) iree-base-compiler iree-base-runtime matplotlib
	$(INSTALL) --no-deps openvino
	touch $@
