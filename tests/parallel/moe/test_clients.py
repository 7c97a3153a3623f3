"""Expert parallelism under `zero.Init`, `from_pretrained`, PEFT and the Trainer."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import expert_jobs as jobs
from tests.support.expert_jobs import assert_same_weights, config_for, make_engine, make_model, train, train_plain
from tests.support.integration_ranks import arguments, auto_config, run_client
from tests.support.ranks import DEVICE, run_on_standin

slow = pytest.mark.slow
WIDTHS = {"experts": 8, "moe_intermediate_size": 64}
STACK_NUMEL = 8 * 2 * 64 * 16  # Of one layer's gate and up projections, which no other tensor comes near.


class LargestAllocation(TorchDispatchMode):
    def __init__(self, device=None):
        super().__init__()
        self.device = device
        self.numel = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_alias = any(each.alias_info for each in operation._schema.returns)
        is_new = type(result) is torch.Tensor and result.is_floating_point() and not (result.is_meta or is_alias)
        if is_new and self.device in (None, result.device.type):
            self.numel = max(self.numel, result.numel())
        return result


def save(model, folder):
    model.save_pretrained(folder)
    dist.barrier()


def under_init(config, build):
    from transformers.integrations import HfDeepSpeedConfig

    announcement = HfDeepSpeedConfig(config)  # While it lives, transformers builds models under `zero.Init`.
    with LargestAllocation() as largest:
        model = build()
    del announcement
    return model.train(), largest.numel


def load_and_train(folder, options, lora, tensor_size):
    import peft
    from transformers import AutoModelForCausalLM

    save(make_model(**options), folder)
    config = config_for(3, 2, tensor_parallel={"autotp_size": tensor_size})
    model, largest = under_init(config, lambda: AutoModelForCausalLM.from_pretrained(folder))
    model = copy.deepcopy(model)  # As for a reference model. A parameter's copy loses its attributes.
    plain = make_model(**options, lora=lora)
    if lora:
        save(plain, folder / "adapter")
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    assert_same_weights(train(make_engine(model, config)), train_plain(plain, 2 // tensor_size))
    return largest


@pytest.mark.parametrize(
    ("options", "lora", "tensor_size"),
    [
        (WIDTHS, False, 1),
        pytest.param({}, False, 2, marks=slow),
        pytest.param({"family": "mixtral"}, True, 1, marks=slow),
    ],
)
def test_from_pretrained_reads_only_a_ranks_own_experts(tmp_path, options, lora, tensor_size):
    assert max(run_client(load_and_train, tmp_path, options, lora, tensor_size)) <= STACK_NUMEL // 2


def initialize_from_the_host(stage):
    model = make_model(**WIDTHS, num_hidden_layers=1, seed=dist.get_rank())
    with LargestAllocation("cuda") as largest:
        make_engine(model, config_for(stage, 2))
    return largest.numel


@pytest.mark.parametrize("stage", [1, 3])
def test_only_a_ranks_own_experts_reach_its_device(stage):
    own = (STACK_NUMEL + STACK_NUMEL // 2) // 2  # One bucket, with both projections of half the experts.
    assert run_on_standin(initialize_from_the_host, stage) == [own, own]


def generate_to_different_lengths():
    model = make_model(output_router_logits=False, use_cache=True).eval()
    prompt = torch.tensor([[5, 6 + dist.get_rank()]], device=DEVICE)
    options = {"max_new_tokens": 2 + 3 * dist.get_rank(), "do_sample": False, "eos_token_id": None}
    wanted = copy.deepcopy(model).to(DEVICE).generate(prompt, **options)
    assert torch.equal(make_engine(model, config_for(2, 2)).module.generate(prompt, **options), wanted)


def test_ranks_may_generate_different_numbers_of_tokens():
    run_client(generate_to_different_lengths)


def build_anew(directly):
    import deepspeed
    from transformers import AutoModelForCausalLM, Qwen3MoeForCausalLM

    def construct():
        with deepspeed.zero.Init(config_dict_or_path=config):
            return Qwen3MoeForCausalLM(jobs.model_config(**WIDTHS))

    config = config_for(3, 2)
    build = construct if directly else lambda: AutoModelForCausalLM.from_config(jobs.model_config(**WIDTHS))
    model, largest = under_init(config, build)
    return largest, train(make_engine(model, config), steps=())


@pytest.mark.parametrize("directly", [False, True])
def test_new_experts_are_initialized_and_all_differ(directly):
    for largest, weights in run_client(build_anew, directly):
        assert largest <= STACK_NUMEL // 2
        experts = torch.cat([values for name, values in weights.items() if name.endswith("gate_up_proj")]).flatten(1)
        assert len(experts.unique(dim=0)) == 16
        torch.testing.assert_close(experts.std(1), torch.full([16], 0.2), rtol=0.1, atol=0)


def run_trainer(folder, stage, lora):
    """Returns the weights in its checkpoint."""
    import peft
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    save(make_model(), folder / "start")
    if lora:
        save(make_model(lora=True), folder / "adapter")
    config = None if stage is None else auto_config(stage) | {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    args = arguments(TrainingArguments, folder / "out", config, max_steps=2, save_strategy="steps", save_steps=2)
    model = AutoModelForCausalLM.from_pretrained(folder / "start")
    if lora:
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    rows = torch.randint(2, jobs.VOCAB, (16, 6), generator=torch.Generator().manual_seed(0))
    trainer = Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    dist.barrier()
    return load_file(folder / "out" / "checkpoint-2" / f"{'adapter_' * lora}model.safetensors")


@pytest.mark.parametrize(
    ("stage", "lora"), [(2, False), *(pytest.param(*each, marks=slow) for each in [(3, False), (1, True), (3, True)])]
)
def test_the_trainer_saves_what_it_would_without_an_engine(tmp_path, stage, lora):
    wanted = run_client(run_trainer, tmp_path, None, lora)[0]
    (tmp_path / "out").rename(tmp_path / "plain")
    torch.testing.assert_close(run_client(run_trainer, tmp_path, stage, lora)[0], wanted, rtol=1e-3, atol=2e-5)
