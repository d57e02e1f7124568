PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT := out/demo
SAMPLE := sample_traces/synthetic-gpu

.PHONY: demo test lint torch bench bench-commands bench-prediction fuzz schema

demo: $(VENV)/.product
	$(BIN)/chakra convert $(SAMPLE) -o $(OUT)/gpu
	$(BIN)/chakra check $(OUT)/gpu
	$(BIN)/chakra replay $(OUT)/gpu --network-speed 0.25
	$(BIN)/chakra report $(OUT)/gpu -o $(OUT)/report.html
	$(BIN)/chakra convert sample_traces/captured-gloo -o $(OUT)/gloo
	$(BIN)/chakra replay $(OUT)/gloo

test: $(VENV)/.test
	$(BIN)/python -m pytest -q

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Turns on the tests that capture real runs, and those of dry runs.
torch: $(VENV)/.product
	$(BIN)/python -m pip install -q torch==2.13.0 transformers

export PEER
bench: $(VENV)/.product
	$(BIN)/python -m compileall -q chakra_tools
	$(BIN)/python -m benchmarks.speed $${PEER:+--peer "$$PEER"}

# Both versions are installed alike, since an editable install starts more slowly.
RELEASE ?= 1930831
bench-commands:
	rm -rf out/bench && git clone -q . out/bench/release && git -C out/bench/release checkout -q $(RELEASE)
	$(PYTHON) -m venv out/bench/old && out/bench/old/bin/pip install -q out/bench/release
	$(PYTHON) -m venv out/bench/new && out/bench/new/bin/pip install -q ".[numba,pandas]"
	out/bench/new/bin/python -m benchmarks.commands out/bench/old/bin $${ASTRA_SIM:+--astra-sim "$$ASTRA_SIM"}

bench-prediction: torch
	$(BIN)/python -m benchmarks.synthetic_predictions
	$(BIN)/python -m benchmarks.real_predictions

FUZZ_SECONDS ?= 120
fuzz: $(VENV)/.product
	$(BIN)/python -m pip install -q atheris
	for target in mend traces graph; do $(BIN)/python -m tests.fuzz $$target $(FUZZ_SECONDS) || exit 1; done

schema: $(VENV)/.test
	$(BIN)/python -m grpc_tools.protoc -Ischema --descriptor_set_out=chakra_tools/formats/et_def.desc et_def.proto

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.product
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
