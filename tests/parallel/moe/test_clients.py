"""Expert parallelism under `zero.Init`, `from_pretrained`, PEFT and the Trainer."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import expert_jobs as jobs
from tests.support.expert_jobs import assert_same_weights, config_for, make_engine, make_model, train, train_plain
from tests.support.integration_ranks import arguments, auto_config, run_client

slow = pytest.mark.slow
WIDTHS = {"experts": 8, "moe_intermediate_size": 64}
STACK_NUMEL = 8 * 2 * 64 * 16  # Of one layer's gate and up projections, which no other tensor comes near.


class LargestAllocation(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.numel = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_alias = any(each.alias_info for each in operation._schema.returns)
        if type(result) is torch.Tensor and result.is_floating_point() and not (result.is_meta or is_alias):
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


def load_and_train(folder, options, lora):
    import peft
    from transformers import AutoModelForCausalLM

    save(make_model(**options), folder)
    config = config_for(3, 2)
    model, largest = under_init(config, lambda: AutoModelForCausalLM.from_pretrained(folder))
    plain = make_model(**options, lora=lora)
    if lora:
        save(plain, folder / "adapter")
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    assert_same_weights(train(make_engine(model, config)), train_plain(plain, 2))
    return largest


@pytest.mark.parametrize(
    ("options", "lora"),
    [(WIDTHS, False), ({"family": "gpt_oss"}, False), pytest.param({"family": "mixtral"}, True, marks=slow)],
)
def test_from_pretrained_reads_only_a_ranks_own_experts(tmp_path, options, lora):
    assert max(run_client(load_and_train, tmp_path, options, lora)) <= STACK_NUMEL // 2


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
