"""The benchmark models, with random weights and random tokens that are the same for every contender."""

from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Model:
    family: str  # A `model_type` of transformers.
    settings: dict[str, Any]
    tokens: int  # In one rank's micro-batch.
    steps: int  # How many steps to time by default: fewer where they are long.
    build_on_device: bool = False  # One thread of the host would take longer to draw its weights than the steps take.

    def build(self, seed: int = 0) -> torch.nn.Module:
        """The model in fp32, as a user would hand it to an engine."""
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(seed)
        config = AutoConfig.for_model(self.family, use_cache=False, **self.settings)
        return AutoModelForCausalLM.from_config(config).train()

    def batch(self, index: int, rank: int, device: torch.device) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(1000 * index + rank)
        tokens = torch.randint(self.settings["vocab_size"], (1, self.tokens), generator=generator).to(device)
        return {"input_ids": tokens, "labels": tokens}

    def flops_per_token(self) -> int:
        """Of a Llama's forward and backward, as the PaLM paper counts them for MFU: attention is not halved."""
        layers, hidden = self.settings["num_hidden_layers"], self.settings["hidden_size"]
        key_width = hidden * self.settings["num_key_value_heads"] // self.settings["num_attention_heads"]
        layer = hidden * (2 * hidden + 2 * key_width + 3 * self.settings["intermediate_size"])
        return 6 * (layers * layer + hidden * self.settings["vocab_size"]) + 12 * layers * hidden * self.tokens


def tied_llama(layers: int, hidden: int, inner: int, heads: int, key_heads: int, vocabulary: int, tokens: int) -> Model:
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "max_position_embeddings": tokens,
    }
    return Model("llama", settings, tokens, steps=10)


def _llama(*, layers: int, hidden: int, heads: int, vocabulary: int, tokens: int, steps: int) -> Model:
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": hidden * 11 // 4,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "vocab_size": vocabulary,
    }
    return Model("llama", settings, tokens, steps)


# Without dropout the contenders' losses can be compared.
_GPT2_124M = {"vocab_size": 50257, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}

MODELS = {
    "gpt2": Model("gpt2", _GPT2_124M, tokens=256, steps=10),
    "deep-llama": _llama(layers=32, hidden=256, heads=4, vocabulary=4096, tokens=128, steps=30),  # 26M parameters.
    "large-llama": _llama(layers=38, hidden=768, heads=12, vocabulary=4096, tokens=128, steps=4),  # 258M.
    # So little arithmetic that the step shows what the engine itself costs.
    "narrow-llama": _llama(layers=64, hidden=32, heads=4, vocabulary=256, tokens=16, steps=60),
    # Few layers and long samples, so that a pipeline's activations are large.
    "long-llama": _llama(layers=8, hidden=256, heads=4, vocabulary=512, tokens=1024, steps=10),
    "qwen2": replace(_llama(layers=12, hidden=512, heads=8, vocabulary=16384, tokens=256, steps=10), family="qwen2"),
    # The published architectures.
    "smollm2-135m": tied_llama(30, 576, 1536, 9, 3, 49152, tokens=2048),
    "llama3.2-1b": replace(tied_llama(16, 2048, 8192, 32, 8, 128256, tokens=8192), build_on_device=True),
    # To try a benchmark out.
    "tiny-llama": replace(tied_llama(2, 32, 64, 4, 2, 64, tokens=8), steps=2, build_on_device=True),
}
