# Every target sets up what it needs, in .venv. ARGS goes to pytest or to the benchmark: make test ARGS="-k swap".
PYTHON ?= python3
ARGS ?=
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
PYTEST := $(BIN)/python -m pytest

# Two ranks cannot share one GPU over NCCL.
DEMO_RANKS ?= $(if $(filter 1,$(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')),1,2)

.PHONY: help setup demo test lint bench gpu-test test-slow test-kernels test-clients test-parallel test-hosts test-packaging

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-16s %s\n", $$1, $$2 }'

setup: ## Install everything for development, the real DeepSpeed included
	@$(PYTHON) tools/setup_venv.py dev

demo: ## Fine-tune distilgpt2 with a stock Hugging Face Trainer script, at ZeRO stage 3
	@$(PYTHON) tools/setup_venv.py demo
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

bench: setup ## Compare step time and memory with DeepSpeed and FSDP2
	$(BIN)/python -m benchmarks.step $(ARGS)

gpu-test: setup ## Run the tests that one GPU can show, on CUDA
	@$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU here.')"
	DSBACKEND_TEST_DEVICE=cuda $(PYTEST) -m gpu $(ARGS)

test-slow: setup ## Run every slow test, those of the targets below included
	$(PYTEST) -m slow $(ARGS)

test-clients: setup ## Run every test of Trainer, Accelerate, PEFT, TRL, Lightning and the model families
	$(PYTEST) -m "slow or not slow" tests/clients $(ARGS)

test-parallel: setup ## Run every test of tensor, expert and sequence parallelism, on up to 8 ranks
	$(PYTEST) -m "slow or not slow" tests/parallel $(ARGS)

test-hosts: setup ## Launch over ssh on two network namespaces (needs root, iproute2 and openssh-server)
	$(PYTEST) -m slow tests/launch/test_two_hosts.py $(ARGS)

test-packaging: setup ## Install from a wheel, from git and without a compiler, and run the demo script
	$(PYTEST) -m slow tests/cli/test_packaging.py $(ARGS)

test-kernels: setup ## Run the kernels under ASan and UBSan, on more sizes and under torch.compile
	$(PYTEST) -m slow tests/kernels tests/fused $(ARGS)
