"""A tiny causal language model of any family of transformers."""

import dataclasses

import torch

VOCABULARY = 67

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 5,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "router_aux_loss_coef": 0.1,
    "output_router_logits": True,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 4,
    "mamba_n_heads": 8,
    "mamba_d_state": 4,
    "mamba_chunk_size": 4,
    "rotary_dim": 4,
    "n_shared_experts": 1,
    "num_kv_shared_layers": 0,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
}


def tiny_config(family, **settings):
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[family]
    known = {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map)
    sizes = {name: value for name, value in _SIZES.items() if name in known}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return kind(**sizes | settings)


def tiny_model(family, **settings):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **settings))
    with torch.no_grad():
        for param in model.parameters():
            if param.dim() == 1:  # Ones and zeros would hide a mistake in a norm's weight or a bias.
                param += torch.randn_like(param) / 4
    return model.train()


def on_meta(folder, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **settings))


def padded_batch(seed, length=16):
    """The model's inputs and its labels. One sample is padded on the left, and one on the right."""
    tokens = torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(tokens)
    mask[0, :2] = mask[1, -3:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[0, :3] = -100
    return {"input_ids": tokens, "attention_mask": mask}, labels
