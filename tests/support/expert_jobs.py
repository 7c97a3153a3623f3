"""Tiny transformers MoE models, trained with expert parallelism and in plain PyTorch."""

import torch
import torch.distributed as dist

import dsbackend
from tests.support.ranks import DEVICE

VOCAB, RATE, STEPS = 41, 0.5, 2
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": VOCAB}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "num_experts_per_tok": 2, "use_cache": False}
EXPERT_LORA = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
EXPERT_LORA["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]


def model_config(family="qwen3_moe", experts=4, **options):
    import transformers

    own = (
        {"num_experts": experts, "moe_intermediate_size": 8}
        if family == "qwen3_moe"
        else {"num_local_experts": experts}
    )
    return transformers.AutoConfig.for_model(family, **SIZES | own | {"output_router_logits": True} | options)


def make_model(family="qwen3_moe", experts=4, lora=False, seed=0, **options):
    import transformers

    torch.manual_seed(seed)
    config = model_config(family, experts, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, param in model.named_parameters():
        if name.endswith("_bias"):
            torch.nn.init.normal_(param, std=0.1)
    return with_lora(model) if lora else model


def with_lora(model):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**EXPERT_LORA))


def loss_of(model, step, replica, device=DEVICE):
    ids = torch.randint(2, VOCAB, (2, 6), generator=torch.Generator().manual_seed(10 * step + replica)).to(device)
    return model(input_ids=ids, labels=ids).loss


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], RATE, momentum=0.5)


def train_plain(model, num_replicas, steps=STEPS, loss_of=loss_of):
    optimizer = sgd(model)
    for step in range(steps):
        optimizer.zero_grad()
        for replica in range(num_replicas):
            (loss_of(model, step, replica, "cpu") / num_replicas).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return {name: param.detach() for name, param in model.named_parameters()}


def config_for(stage, degree, zero=(), **more):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **dict(zero)},
        "expert_parallel": {"enabled": degree is not None, "autoep_size": degree or 1},
        **more,
    }


def make_engine(model, config):
    return dsbackend.initialize(model=model, optimizer=sgd(model), config=config)[0]


def train(engine, steps=range(STEPS), loss_of=loss_of):
    replica = engine.mpu.get_data_parallel_rank() if engine.mpu else dist.get_rank()
    for step in steps:
        engine.backward(loss_of(engine, step, replica))
        engine.step()
    return {name: values.cpu() for name, values in engine.full_parameters()}


def assert_same_weights(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5)
