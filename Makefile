PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT := out/demo
SAMPLE := sample_traces/synthetic-gpu

.PHONY: demo test quick lint torch test-newest-torch test-frameworks test-profilers bench bench-commands bench-edit-speed bench-conversion bench-prediction bench-hardware bench-networks bench-dry-run bench-plan bench-edits fuzz schema

demo: $(VENV)/.product
	@echo "1. The traces of a synthetic job on 8 GPUs become graphs. Would ASTRA-sim trip on them?"
	@$(BIN)/chakra convert $(SAMPLE) -o $(OUT)/gpu >/dev/null
	@$(BIN)/chakra check $(OUT)/gpu
	@printf "\n2. What would a step take on more ranks, in nodes of four, over a slow and a fast network?\n"
	@$(BIN)/chakra sweep $(OUT)/gpu --ranks 8,64 --gpus-per-node 4 --inter-node-bandwidth 2,50
	@printf "\n3. Where does the step go, and what would shorten it?\n"
	@$(BIN)/chakra report $(OUT)/gpu --brief -o $(OUT)/report.html

test: $(VENV)/.test
	$(BIN)/python -m pytest -q

quick: $(VENV)/.test
	$(BIN)/python -m pytest -q -m "not slow"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Turns on the tests that capture real runs, and those of dry runs.
torch: $(VENV)/.product
	$(BIN)/python -m pip install -q torch==2.13.0 transformers

# What `pip install ".[torch]"` gives, in an environment of its own: the README's commands, and some dry runs.
NEWEST := out/newest-torch
test-newest-torch:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install -q ".[torch]" "torch==2.14.*" pytest hypothesis
	$(NEWEST)/bin/python -m pytest -q tests/test_manual.py -k README
	$(NEWEST)/bin/python -m pip install -q pandas safetensors
	$(NEWEST)/bin/python -m pytest -q tests/dryrun/test_dry_run_against_gloo.py tests/dryrun/test_dry_run_safety.py \
		tests/dryrun/test_dry_run_isolation.py -k "interleaved or (same_calls and autocast) or reads_its_changes or own_processes"

# Training frameworks, unedited, on PyTorch's CUDA build. The counts on paper hold for these releases.
FRAMEWORKS := transformers==5.27.1 accelerate==1.16.0 peft==0.22.0 lightning==2.6.6 deepspeed==0.20.4 \
	megatron-core==0.16.1 torchtitan==0.3.0 torchao==0.18.0
test-frameworks:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install -q ".[torch,pandas]" "torch==2.14.*" pytest hypothesis setuptools $(FRAMEWORKS)
	$(NEWEST)/bin/python -m pytest -q tests/dryrun/test_frameworks.py tests/planning/test_frameworks_agree.py

# Real profiles of JAX and PaddlePaddle, recorded on the CPU.
test-profilers:
	$(PYTHON) -m venv out/profilers
	out/profilers/bin/python -m pip install -q . pytest hypothesis setuptools jax==0.10.2 paddlepaddle==3.3.1
	out/profilers/bin/python -m pytest -q tests/convert/test_xla.py tests/convert/test_other_profilers.py -k real_run

export PEER
bench: $(VENV)/.product
	$(BIN)/python -m compileall -q chakra_tools
	$(BIN)/python -m benchmarks.speed $${PEER:+--peer "$$PEER"}
	$(BIN)/python -m benchmarks.readers

# Both versions are installed alike, since an editable install starts more slowly.
define install_both
	rm -rf out/bench && git clone -q . out/bench/release && git -C out/bench/release checkout -q $(or $(RELEASE),$(1))
	$(PYTHON) -m venv out/bench/old && out/bench/old/bin/pip install -q "out/bench/release[numba,pandas]"
	$(PYTHON) -m venv out/bench/new && out/bench/new/bin/pip install -q ".[numba,pandas]"
endef

bench-conversion:
	$(call install_both,79d6336)
	out/bench/new/bin/python -m benchmarks.conversion out/bench/old/bin

bench-commands:
	$(call install_both,04a7e8b)
	out/bench/new/bin/python -m benchmarks.commands out/bench/old/bin $${ASTRA_SIM:+--astra-sim "$$ASTRA_SIM"}

bench-edit-speed:
	$(call install_both,79d6336)
	out/bench/new/bin/python -m benchmarks.commands out/bench/old/bin --edits

bench-prediction: torch
	$(BIN)/python -m benchmarks.synthetic_predictions
	$(BIN)/python -m benchmarks.real_predictions

bench-hardware: torch $(VENV)/.pandas
	$(BIN)/python -m benchmarks.hardware
	test -z "$$ASTRA_SIM" || $(BIN)/python -m benchmarks.astra_sim "$$ASTRA_SIM"

bench-networks: $(VENV)/.pandas
	$(BIN)/python -m benchmarks.networks
	test -z "$$ASTRA_SIM_NS3" || $(BIN)/python -m benchmarks.ns3_jobs "$$ASTRA_SIM_NS3"

bench-dry-run: torch $(VENV)/.pandas
	$(BIN)/python -m pip install -q psutil
	$(BIN)/python -m benchmarks.fit_host
	$(BIN)/python -m benchmarks.dry_runs

bench-plan: torch $(VENV)/.pandas test-frameworks
	$(BIN)/python -m benchmarks.plans
	$(BIN)/python -m benchmarks.calibration
	$(NEWEST)/bin/python -m benchmarks.torchtitan_runs

bench-edits: torch $(VENV)/.pandas
	$(BIN)/python -m pip install -q torchao==0.18.0
	$(BIN)/python -m benchmarks.edits

FUZZ_SECONDS ?= 120
fuzz: $(VENV)/.product
	$(BIN)/python -m pip install -q atheris
	for target in mend traces profile graph; do PYTHONPATH=tests $(BIN)/python -m tests.fuzz $$target $(FUZZ_SECONDS) || exit 1; done

schema: $(VENV)/.test
	$(BIN)/python -m grpc_tools.protoc -Ischema --descriptor_set_out=chakra_tools/et/et_def.desc et_def.proto
	$(BIN)/python -m grpc_tools.protoc -Ischema --descriptor_set_out=chakra_tools/convert/read/xla/xla.desc xla.proto

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.pandas: $(VENV)/.%: $(VENV)/.product
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
