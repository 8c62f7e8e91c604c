PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
OLDEST := .venv-oldest
VLLM := .venv-vllm
RUN := runs/quickstart-$(shell date +%Y%m%d-%H%M%S)

.PHONY: venv bytecode quickstart test test-long test-all test-megatron test-oldest test-oldest-triton test-hubs test-peers test-vllm lint format

venv: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

# The two ranks need two GPUs. With fewer, they run on the CPU. The last stage has the output
# layer, which costs as much as six others.
quickstart: venv
	[ "$$(nvidia-smi --list-gpus 2>/dev/null | wc -l)" -ge 2 ] || export CUDA_VISIBLE_DEVICES=; \
	OMP_NUM_THREADS=1 $(BIN)/torchrun --rdzv-backend loopback --nproc-per-node 2 -m megatron_rl train \
		--config launch/recipes/quickstart.yaml --decoder-last-pipeline-num-layers 12 \
		--save $(RUN) --save-hf $(RUN)/model

# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile what it imports.
bytecode: venv
	$(BIN)/python -m compileall -q -x tests/fixtures megatron_rl tests

test: bytecode
	$(BIN)/pytest -q -n 2 -m 'not slow and not long and not vllm'

test-long: bytecode
	$(BIN)/pytest -q -n 2 -m 'long and not slow and not vllm'

test-all: bytecode test-oldest test-hubs test-peers $(VLLM)/.installed
	$(BIN)/pytest -q -n 2 -m 'not vllm'
	$(VLLM_TESTS) -m vllm

# The tests whose results can depend on the release of megatron-core.
test-megatron: bytecode
	$(BIN)/pytest -q -n 2 -m 'megatron and not slow' -k 'not triton or ep2' \
		tests/families tests/backends tests/config tests/models tests/launch tests/engine/test_graphs.py \
		tests/checkpoint/test_resume.py tests/checkpoint/test_optimizer_offload.py \
		tests/rollout/test_placement.py tests/audit tests/adapters/test_parity.py

# Each dependency but torch at its lower bound. TRL is there only for its chat templates, and
# mistral-common because transformers acts otherwise beside it.
$(OLDEST)/.installed: pyproject.toml setup.py constraints.txt tests/support/lower_bounds.py
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m tests.support.lower_bounds > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install --quiet --constraint constraints.txt --constraint $(OLDEST)/bounds.txt \
		--editable '.[test,wandb]' mistral-common
	$(OLDEST)/bin/pip install --quiet --constraint constraints.txt --no-deps trl
	touch $@

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q -n 2 -m 'not slow' tests/data tests/models \
		tests/episodes/test_exactness.py tests/episodes/test_agents.py tests/rewards/test_graders.py \
		tests/adapters/test_files.py tests/report/test_reading.py \
		tests/run/test_train.py::test_what_a_run_writes

test-oldest-triton: venv
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oldest-triton 'triton==3.6.*'
	PYTHONPATH=$(VENV)/oldest-triton $(BIN)/pytest -q tests/ops/test_triton_compile.py -k 90

# They need an older mcp than the other examples do, so they go in a folder of their own.
test-hubs: venv
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/hubs openenv reasoning-gym 'verifiers<0.4'
	PYTHONPATH=$(abspath $(VENV)/hubs) $(BIN)/pytest -q tests/episodes/test_hubs.py

# Only the text of verl's functions is run, so it needs none of its dependencies.
test-peers: venv
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/peers verl
	PYTHONPATH=$(abspath $(VENV)/peers):$$PYTHONPATH $(BIN)/pytest -q -rs tests/algorithms/test_peers.py

$(VLLM)/.installed: pyproject.toml setup.py constraints.txt $(wildcard csrc/*) \
		$(wildcard $(addprefix tests/vllm/rig/,*.sh *.mk *.py common/*))
	rm -f $@
	PYTHON=$(PYTHON) tests/vllm/rig/build.sh $(VLLM)
	touch $@

# Its packages come without bytecode, since the tests import few of their files.
VLLM_TESTS := PYTHONDONTWRITEBYTECODE= $(VLLM)/bin/pytest -q -n 2 --require-vllm tests/vllm

test-vllm: $(VLLM)/.installed
	$(VLLM_TESTS) -m 'vllm and not slow'

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	! grep -rnE '^ *(from|import) tests\..*\btest_' tests --include '*.py'

format: venv
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
