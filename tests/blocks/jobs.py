"""Small transformers models, and one process's engine for them."""

import logging
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.utils import parameters_to_vector

import dsbackend
from dsbackend.config import load_config
from dsbackend.log import logger
from dsbackend.patching.transform import JobDescription
from dsbackend.sharding.dims import ParallelDims
from dsbackend.transforms import apply_transforms, plan_transforms
from dsbackend.utils import safe_get_full_fp32_param
from tests.support.ranks import DEVICE

VOCABULARY = 48
FP8 = {"quantization": {"subchannel": {"enabled": True}}}
# A gradient in e5m2 errs by 5%, and it passes through several products. A missing or wrong one would err by 100%.
FP8_ERROR = 0.15
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_FAMILIES = {
    "llama": {"intermediate_size": 112, "num_key_value_heads": 1},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},  # It has dropout everywhere.
    "gemma2": {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4},
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4},
}


def build(family="llama", lora=False, **changes):
    """As a user would load it, so with `use_cache` on."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = _SIZES | _FAMILIES[family] | {"initializer_range": 0.1} | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).train()
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def tokens(length=11, seed=0, device="cpu"):
    return torch.randint(VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed)).to(device)


def loss_of(model, ids, **options):
    return model(input_ids=ids, labels=ids, **options).loss


def gradients(model, run=lambda model: loss_of(model, tokens())):
    """The loss and every gradient, with the same dropout for each model."""
    torch.manual_seed(1)
    model.zero_grad()
    loss = run(model)
    loss.backward()
    return {"loss": loss.detach(), **{name: param.grad for name, param in model.named_parameters()}}


def transformed(model, sections=None, **options):
    """The model as `initialize` would change it, without an engine. `options` are those of the dsbackend section."""
    config = load_config({"train_batch_size": 1, "dsbackend": options, **(sections or {})})
    job = JobDescription(config, ParallelDims.of(1), torch.device("cpu"))
    plans = plan_transforms(model, job)
    apply_transforms(model, plans, SimpleNamespace(world=SimpleNamespace(rank=0)), None)
    return model


def start(model, stage, sections=None, **options):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 32, "stage3_max_reuse_distance": 0},
        "log_level": "error",
        "dsbackend": options,
        **(sections or {}),
    }
    return dsbackend.initialize(model=model, optimizer=sgd(model), config=config)[0]


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.05)


def train(engine, lengths):
    """Each rank has the same batches, so the losses are those of one process."""
    losses = []
    for length in lengths:
        losses.append(engine.backward(loss_of(engine, tokens(length, device=DEVICE))).item())
        engine.step()
    return losses


def train_plain(model, lengths):
    losses, optimizer = [], sgd(model)
    for length in lengths:
        losses.append(gradients(model, partial(loss_of, ids=tokens(length)))["loss"].item())
        optimizer.step()
    return losses


def error_of_update(engine, make_model, lengths):
    """Train, and tell by what fraction the change of the master weights differs from that of plain torch in fp32."""
    dtype = next(engine.parameters()).dtype
    before, after = (make_model().to(dtype).float() for _ in range(2))
    train_plain(after, lengths)
    train(engine, lengths)
    got = [safe_get_full_fp32_param(param).cpu() for param in engine.module.parameters()]
    got, before, after = map(parameters_to_vector, (got, before.parameters(), after.parameters()))
    return ((got - after).norm() / (after - before).norm()).item()


@contextmanager
def logged_warnings():
    messages, handler, level = [], logging.Handler(logging.WARNING), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
