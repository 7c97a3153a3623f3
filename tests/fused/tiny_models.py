"""Small Hugging Face models of each family, and a batch for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

VOCABULARY = 101

_DECODER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
}
_SETTINGS = {
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 16},
    "bert": {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4},
    "gemma2": {**_DECODER, "final_logit_softcapping": 0.5},
}


def tiny_model(family, **settings):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, initializer_range=0.1, **tokens | _SETTINGS.get(family, _DECODER) | settings)
    model = (AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM).from_config(config)
    with torch.no_grad():
        for param in model.parameters():
            if param.dim() == 1:  # Ones and zeros would hide a mistake in a norm's weight or a bias.
                param += torch.randn_like(param) / 4
    return model.train()


def batch(seed=0, device="cpu"):
    tokens = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens, "labels": labels}


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}
