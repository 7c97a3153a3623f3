# Every target sets up what it needs, in .venv. ARGS goes to pytest or to the benchmark: make test ARGS="-k resume".
PYTHON ?= python3
ARGS ?=
BIN := .venv/bin
# Found before .venv is on PATH: a GPU machine's own torch is not in there.
OWN_PYTHON := $(or $(shell command -v $(PYTHON)),$(PYTHON))
export PATH := $(CURDIR)/$(BIN):$(PATH)
PYTEST := $(BIN)/python -m pytest

# Two ranks cannot share one GPU over NCCL.
DEMO_RANKS ?= $(if $(filter 1,$(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')),1,2)

.PHONY: help setup demo test lint docs bench gpu-kit gpu-test gpu-bench
.PHONY: test-slow test-standin test-versions test-rehearsal test-kernels test-clients test-frameworks test-parallel test-hosts test-packaging

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-16s %s\n", $$1, $$2 }'

setup: ## Install everything for development, the real DeepSpeed included
	@$(PYTHON) -m tools.setup_venv dev

demo: ## Fine-tune distilgpt2 with a stock Hugging Face Trainer script, at ZeRO stage 3
	@$(PYTHON) -m tools.setup_venv demo
	$(BIN)/dsbackend run --num_gpus $(DEMO_RANKS) examples/trainer/train.py \
		--deepspeed examples/trainer/ds_config.json --output_dir out/demo $(ARGS)
	$(BIN)/python examples/trainer/generate.py out/demo

test: setup ## Run the tests, less the slow ones
	$(PYTEST) $(ARGS)

lint: setup ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: setup ## Build the manual into out/site, and fail on a broken link
	$(BIN)/python -m tools.docs_site
	$(BIN)/python -m zensical build --clean

bench: setup ## Compare step time and memory with DeepSpeed and FSDP2, on both transports
	$(BIN)/python -m benchmarks.step $(ARGS)

gpu-kit: ## Gather the wheels with which the next two run on a machine with no network
	$(PYTHON) -m tools.gpu_kit $(ARGS)

gpu-test: ## Run the gpu tests on CUDA and NCCL, for under 8 minutes
	$(OWN_PYTHON) -m tools.on_gpu tools.gpu_test $(ARGS)

gpu-bench: ## Time a 1B Llama and the kernels on a GPU, beside FSDP2 and DeepSpeed, for under 8 minutes
	$(OWN_PYTHON) -m tools.on_gpu benchmarks.gpu $(ARGS)

test-slow: setup ## Run every slow test, those of the targets below included
	$(PYTEST) -m slow $(ARGS)

test-standin: setup ## Run every gpu test on the stand-in GPU
	DSBACKEND_TEST_DEVICE=standin $(PYTEST) -m gpu $(ARGS)

test-rehearsal: setup ## Run gpu-test and gpu-bench from a kit, with no network, on the stand-in GPU (needs root and iproute2)
	$(PYTEST) -m slow tests/tools/test_rehearsal.py $(ARGS)

test-versions: setup ## Run a selection of the tests on the oldest and the newest torch, each in an environment of its own
	$(PYTHON) -m tools.torch_versions $(ARGS)

test-clients: setup ## Run every test of Trainer, Accelerate, PEFT, TRL, Lightning and the model families
	$(PYTEST) -m "slow or not slow" tests/integrations $(ARGS)

test-frameworks: setup ## Run LLaMA-Factory, ms-swift, axolotl, OpenRLHF and others, each in an environment of its own
	$(PYTHON) -m tools.frameworks $(ARGS)

test-parallel: setup ## Run every test of tensor, expert, sequence and pipeline parallelism, on up to 16 ranks
	$(PYTEST) -m "slow or not slow" tests/parallel $(ARGS)

test-hosts: setup ## Launch over ssh on two network namespaces (needs root, iproute2 and openssh-server)
	$(PYTEST) -m slow tests/launch/test_two_hosts.py $(ARGS)

test-packaging: setup ## Install from a wheel, from git and without a compiler, and run the demo script
	$(PYTEST) -m slow tests/cli/test_packaging.py $(ARGS)

test-kernels: setup ## Run the kernels under ASan and UBSan, on more sizes and under torch.compile
	$(PYTEST) -m slow tests/kernels tests/fused $(ARGS)
