"""Ranks that run client libraries under the import redirect, and what the client tests share.

The oracle for a client's trainer is the same trainer on the same ranks with no config, which is torch's DDP.
Clients are imported inside the functions that run on the ranks, after the redirect is installed.
"""

import gc
import os

import torch

from tests.support.ranks import DEVICE, GPU, run_on_pool, use_redirect

VOCAB = 67  # Odd, so that shards need padding.
EOS = 1
# With a large eps Adam is sensitive to the scale of the gradients, so a wrong average shows.
ADAM = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.0}


def use_redirect_offline():
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
    use_redirect()


def run_client(work, *args, world=2, **kwargs):
    return run_on_pool(world, use_redirect_offline, _afresh, (work, *args), kwargs)


def run_client_on_gpu(work, *args, **kwargs):
    return run_on_pool(2, use_redirect_offline, _afresh, (work, *args), kwargs, GPU)


def _afresh(work, *args, **kwargs):
    """Clients keep their settings in singletons and environment variables."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    environment = dict(os.environ)
    torch.manual_seed(0)
    try:
        return work(*args, **kwargs)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment)
        gc.collect(1)


def auto_config(stage, **zero):
    """As people write them for the Trainer, but with nothing kept gathered, so that a missed gather shows."""
    auto = dict.fromkeys(
        ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
        "auto",
    )
    section = {
        "stage": stage,
        "reduce_bucket_size": "auto",
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0,
    }
    section["stage3_gather_16bit_weights_on_model_save"] = True
    return {**auto, "bf16": {"enabled": "auto"}, "zero_optimization": section | zero}


def arguments(kind, folder, config, **options):
    defaults = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "ddp_find_unused_parameters": False,
    }
    return kind(output_dir=str(folder), deepspeed=config, use_cpu=DEVICE == "cpu", **defaults | options)


def save_llama(folder, **options):
    """Returns its weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 67, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": EOS, "tie_word_embeddings": True}
    model = LlamaForCausalLM(LlamaConfig(initializer_range=0.1, **sizes | tokens | options))
    model.save_pretrained(folder)
    torch.distributed.barrier()
    return weights(model)


def load_llama(folder, **options):
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained(folder, **options)


def saved_weights(folder):
    return weights(load_llama(folder))


def token_rows(count, seed=0):
    return torch.randint(2, VOCAB, (count, 12), generator=torch.Generator().manual_seed(seed))


def token_dataset(count, seed=0):
    return [{"input_ids": row, "labels": row} for row in token_rows(count, seed)]


def weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(model.parameters()):
        return {name: param.detach().to("cpu", torch.float32, copy=True) for name, param in model.named_parameters()}


def stage_of(model):
    """None if it is not our engine."""
    import dsbackend

    return model.zero_optimization_stage() if isinstance(model, dsbackend.DeepSpeedEngine) else None


def outcome(trainer):
    steps = [row for row in trainer.state.log_history if "loss" in row]
    return {
        "stage": stage_of(trainer.model_wrapped),
        "weights": weights(trainer.model),
        "losses": [row["loss"] for row in steps],
        "norms": [row["grad_norm"] for row in steps],
    }


def assert_same_training(ranks, expected, stage):
    """In fp32 only the order of sums differs. Training moves each weight by about 1e-2."""
    assert expected["stage"] is None
    assert min(expected["norms"]) > 0
    for result in ranks:
        assert result["stage"] == stage
        for key in ("losses", "norms", "weights"):
            torch.testing.assert_close(result[key], expected[key], rtol=1e-3, atol=2e-5)
