"""A tiny transformers model of each family, loaded under `zero.Init` and trained at stage 3, against plain PyTorch."""

import pytest
import torch
import torch.distributed as dist

from tests.support.integration_ranks import VOCAB, run_client, weights
from tests.support.ranks import DEVICE

STEPS, RATE, IMAGE_TOKEN = 3, 0.05, 2
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
SEQ2SEQ = {"vocab_size": VOCAB, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
BART = SEQ2SEQ | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
WAVES = TEXT | {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "ctc_loss_reduction": "mean"}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_length": 2, "layerdrop": 0.4}


def tokens(length=8):
    return torch.randint(3, VOCAB - 1, (2, length))


def text():
    return dict.fromkeys(("input_ids", "labels"), tokens())


def pairs():
    return {"input_ids": tokens(), "labels": tokens(5)}


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def captions():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "input_ids": tokens(), "return_loss": True}


def waves():
    return {"input_values": torch.randn(2, 80), "labels": tokens(3)}


def spectra():
    return {"input_features": torch.randn(2, 4, 12), "labels": tokens(5)}


def chats():
    """About half of them have no image, so ranks run different parts of the model."""
    batch = {"input_ids": tokens(), "labels": tokens()}
    if torch.rand(()) < 0.5:
        batch["input_ids"][:, :4] = IMAGE_TOKEN
        batch["pixel_values"] = torch.randn(2, 3, 16, 16)
    return batch


LLAVA = {"text_config": DECODER | {"model_type": "llama"}, "image_token_index": IMAGE_TOKEN}
LLAVA["vision_config"] = VISION | {"model_type": "clip_vision_model"}
WHISPER = BART | {"num_mel_bins": 4, "max_source_positions": 6, "bos_token_id": 1, "eos_token_id": 1}

# By model type: the task, the config and the batch.
COMMON = {
    "llama": ("ForCausalLM", DECODER, text),
    "t5": ("ForSeq2SeqLM", SEQ2SEQ | {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}, pairs),
    "bert": ("ForMaskedLM", TEXT, text),
    "resnet": ("ForImageClassification", {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]}, images),
    "wav2vec2": ("ForCTC", WAVES, waves),
    "llava": ("ForImageTextToText", LLAVA, chats),
    "mixtral": ("ForCausalLM", DECODER | {"num_local_experts": 4, "output_router_logits": True}, text),
}
MORE = {
    **dict.fromkeys(("gpt2", "gpt_neox", "bloom", "falcon"), ("ForCausalLM", TEXT, text)),
    **dict.fromkeys(("qwen3", "gemma3_text", "phi3"), ("ForCausalLM", DECODER, text)),
    **dict.fromkeys(("roberta", "albert", "deberta-v2", "distilbert", "modernbert"), ("ForMaskedLM", TEXT, text)),
    "opt": ("ForCausalLM", TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 8, "layerdrop": 0.4}, text),
    "mamba": ("ForCausalLM", TEXT | {"intermediate_size": 32, "state_size": 4}, text),
    "qwen3_moe": ("ForCausalLM", DECODER | EXPERTS | {"num_experts": 4}, text),
    "gpt_oss": ("ForCausalLM", DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}, text),
    "bart": ("ForSeq2SeqLM", BART, pairs),
    "vit": ("ForImageClassification", VISION, images),
    "swin": ("ForImageClassification", {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}, images),
    "convnext": ("ForImageClassification", {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [2, 1]}, images),
    "clip": ("", {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8}, captions),
    "siglip": ("", {"text_config": TEXT, "vision_config": VISION}, captions),
    "wavlm": ("ForCTC", WAVES, waves),
    "whisper": ("ForSpeechSeq2Seq", WHISPER, spectra),
}


def loss_of(model, make_batch, step, rank):
    """Dropout, layer drop and masking depend on the step and the rank alone."""
    from transformers import set_seed

    set_seed(2 * step + rank)
    batch = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in make_batch().items()}
    return model(**batch).loss


def train_both_ways(folder, family, recomputes):
    import deepspeed
    import transformers
    from transformers.integrations import HfDeepSpeedConfig

    task, settings, make_batch = (COMMON | MORE)[family]
    kind = getattr(transformers, f"AutoModel{task}")
    kind.from_config(transformers.AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    dist.barrier()

    plain = kind.from_pretrained(folder).to(DEVICE).train()
    start, optimizer = weights(plain), torch.optim.SGD(plain.parameters(), RATE)
    for step in range(STEPS):
        for rank in range(2):  # One after the other, because BatchNorm sees one rank's samples.
            (loss_of(plain, make_batch, step, rank) / 2).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0},
    }
    announcement = HfDeepSpeedConfig(config)  # While it lives, `from_pretrained` shards as it loads.
    model = kind.from_pretrained(folder).train()
    del announcement
    model.requires_grad_()  # Without ZeRO, loading also unfreezes Whisper's positions.
    held, loaded = sum(param.numel() for param in model.parameters()), weights(model)
    if recomputes and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), RATE), config=config)
    for step in range(STEPS):
        engine.backward(loss_of(engine, make_batch, step, dist.get_rank()))
        engine.step()
    return held, (loaded, start), (weights(model), weights(plain))


@pytest.mark.parametrize(
    ("family", "recomputes"),
    [
        *((family, False) for family in COMMON),
        *(pytest.param(family, False, marks=pytest.mark.slow) for family in MORE),
        *(pytest.param(family, True, marks=pytest.mark.slow) for family in COMMON | MORE),
    ],
)
def test_stage_3_matches_plain_torch(tmp_path, family, recomputes):
    for held, (loaded, start), (trained, expected) in run_client(train_both_ways, tmp_path, family, recomputes):
        assert held == 0
        torch.testing.assert_close(loaded, start, rtol=0, atol=0)
        assert max((expected[name] - start[name]).abs().max() for name in start) > 1e-3
        torch.testing.assert_close(trained, expected, rtol=1e-5, atol=2e-6)
