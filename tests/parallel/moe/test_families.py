"""Every family with transformers' experts interface: loaded under `zero.Init`, and trained as in one process."""

import importlib
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dsbackend.patching.experts import has_experts_interface
from tests.support.expert_jobs import config_for, make_engine, train, train_plain
from tests.support.families import VOCABULARY, tiny_config
from tests.support.integration_ranks import run_client
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.slow

MODELS = Path(find_spec("transformers").origin).parent / "models"
FAMILIES = sorted(
    path.parent.name for path in MODELS.glob("*/modeling_*.py") if "@use_experts_implementation" in path.read_text()
)
# What the common sizes leave too large or unset. A family takes those that it has.
SIZES = {
    **dict.fromkeys(("swa_head_dim", "linear_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("first_dense_intermediate_size", "shared_intermediate_size", "moe_hidden_size"), 16),
    **dict.fromkeys(("swa_num_attention_heads", "linear_num_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("swa_num_key_value_heads", "linear_num_key_heads", "top_k_experts", "moe_k"), 2),
    "shared_experts_intermediate_size": 8,
    "unpadded_vocab_size": VOCABULARY,
    "enable_moe_block": True,
}


def rotary(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4}
SETTINGS = {
    "deepseek_ocr2": SPARSE,
    "dots3_note": {"layer_types": ["full_attention"] * 4, "index_n_heads": 2, "index_head_dim": 8},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [8, 4]} | rotary(1, 1, 2),
    "glm4v_moe": rotary(1, 1, 0),
    "glm5_next": {"qk_rope_head_dim": 0},
    "hy_v4_vl": rotary(1, 1, 2),
    "inkling2_loop": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp": INDEXER | {"indexer_compress_ratio": 2, "hc_lowrank": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def text_model_of(family):
    """The class of the family's language model, and a tiny config for it."""
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    types = [name for name in CONFIG_MAPPING_NAMES if model_type_to_module_name(name) == family]
    model_type = min(types, key=lambda name: (not name.endswith("text"), "vision" in name, len(name)))
    fields = transformers.CONFIG_MAPPING[model_type].__dataclass_fields__
    sizes = {name: size for name, size in SIZES.items() if name in fields}
    config = tiny_config(model_type, **sizes | SETTINGS.get(family, {}))
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    kinds = [
        kind
        for name, kind in vars(module).items()
        if getattr(kind, "config_class", None) is type(config) and "PreTrained" not in name
    ]
    kind = min(kinds, key=lambda kind: (not kind.__name__.endswith("CausalLM"), not kind.__name__.endswith("Model")))
    with torch.device("meta"):
        assert sum(param.numel() for param in kind(config).parameters()) < 2e7, "Give this family smaller SIZES."
    return kind, config


def loss_of(model, step, replica, device=DEVICE):
    torch.manual_seed(replica)
    output = model(input_ids=torch.randint(3, VOCABULARY, (2, 8)).to(device), use_cache=False)
    values = output.get("logits", output.get("last_hidden_state"))
    return (values * torch.randn(values.shape).to(device)).mean() + (output.get("aux_loss") or 0)


def train_both_ways(folder, family, as_published=True):
    from transformers.integrations import HfDeepSpeedConfig

    kind, model_config = text_model_of(family)
    kind(model_config).save_pretrained(folder, save_original_format=as_published)
    dist.barrier()
    plain = kind.from_pretrained(folder, experts_implementation="eager").requires_grad_().train()
    start = {name: param.detach().clone() for name, param in plain.named_parameters()}
    wanted = train_plain(plain, 2, steps=1, loss_of=loss_of)

    config = config_for(3, 2)
    announcement = HfDeepSpeedConfig(config)
    model = kind.from_pretrained(folder).requires_grad_().train()
    del announcement
    layers = list(filter(has_experts_interface, model.modules()))
    assert {2 * experts.down_proj.ds_shape[0] / experts.num_experts for experts in layers} == {1}
    got = train(make_engine(model, config), [0], loss_of)
    # The updates are compared, each on its own scale, because an expert's is small beside its weight.
    assert any((wanted[name] != start[name]).any() for name in wanted if name.endswith("experts.down_proj"))
    for name, values in wanted.items():
        error, update = (got[name] - values).norm(), (values - start[name]).norm()
        assert error <= 1e-3 * update + 2e-7 * values.norm() + 1e-7, name


def test_the_sweep_finds_the_families():
    assert len(FAMILIES) > 70


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_in_one_process(tmp_path, family):
    run_client(train_both_ways, tmp_path, family)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_vl_moe"])
def test_a_checkpoint_may_have_its_experts_stacked_as_the_model_does(tmp_path, family):
    run_client(train_both_ways, tmp_path, family, False)
