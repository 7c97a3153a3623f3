"""Pipelines that are cut from models of transformers compute what the models do."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.parallel.pipeline import backward_weight
from dsbackend.parallel.pipeline.cut import Labelled
from dsbackend.parallel.pipeline.huggingface import causal_lm_layers
from dsbackend.parallel.pipeline.packing import Description, flatten_value, unflatten_value
from dsbackend.pipe import from_causal_lm
from tests.support import parallel_jobs as jobs
from tests.support.families import padded_batch, tiny_model
from tests.support.ranks import DEVICE, run_on_ranks

ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
COMMON = {
    "qwen2": ALTERNATING | {"use_sliding_window": True, "tie_word_embeddings": True},
    "mixtral": {},  # An auxiliary loss over all layers.
    "gemma4_text": ALTERNATING | {"num_kv_shared_layers": 2},  # Inputs for each layer, and keys that layers share.
}
OTHERS = {
    "gemma2": {"final_logit_softcapping": 0.5},
    "gemma3n_text": ALTERNATING | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4},
    **{family: {} for family in ["llama", "mistral", "qwen3", "gemma", "olmo2", "phi3", "cohere2", "granite", "gptj"]},
    **{
        family: {}
        for family in ["gpt_neox", "gpt_oss", "deepseek_v3", "glm_moe_dsa", "qwen3_moe", "qwen3_next", "dots1"]
    },
}


def as_sent(value):
    description, tensors = flatten_value(value)
    return unflatten_value(Description.from_bytes(description.to_bytes()).structure, tensors)


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters() if param.grad is not None}


@pytest.mark.parametrize("family", [*COMMON, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_the_layers_compute_what_the_model_does(family):
    plain, model = (tiny_model(family, **(COMMON | OTHERS)[family]) for _ in range(2))
    value, labels = padded_batch(0)
    wanted = plain(**value, labels=labels, use_cache=False).loss
    *layers, head = causal_lm_layers(model)
    for layer in layers:
        value = as_sent(layer(value))
    found = head(Labelled(value, labels)).loss
    (found + wanted).backward()
    torch.testing.assert_close([found, gradients(model)], [wanted, gradients(plain)])


def test_only_the_hidden_states_and_the_batch_travel():
    inputs, _ = padded_batch(0)
    value = nn.Sequential(*causal_lm_layers(tiny_model("gemma2"))[:3])(inputs)
    assert [list(tensor.shape) for tensor in flatten_value(value)[1]] == [[2, 16], [2, 16], [2, 16, 32]]


def test_a_model_whose_layers_meet_by_other_ways_is_refused():
    model = tiny_model("llama")

    class Summing(type(model.model)):
        def forward(self, input_ids, **_):
            hidden = total = self.embed_tokens(input_ids)
            tables = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=tables)
                total = total + hidden
            return output_class(last_hidden_state=self.norm(total))

    output_class = type(model.model(torch.ones(1, 1, dtype=torch.long)))
    model.model.__class__ = Summing
    with pytest.raises(UnsupportedError, match="depend on each other"):
        causal_lm_layers(model)
    with pytest.raises(UnsupportedError, match="pp_plan"):
        causal_lm_layers(nn.Linear(2, 2))


def start(model, config=None, **options):
    module = from_causal_lm(model, num_stages=2, **options)
    return dsbackend.initialize(model=module, optimizer=jobs.sgd(module), config=jobs.config_for(1, **config or {}))[0]


def evaluate():
    model = tiny_model("gemma2", final_logit_softcapping=0.5).to(DEVICE)
    inputs, labels = batch = padded_batch(0)
    wanted = model.eval()(**{name: each.to(DEVICE) for name, each in inputs.items()}, labels=labels.to(DEVICE))
    engine = start(model, {"sequence_parallel_size": 2}, partition_method="profile", sample_batch=batch)
    loss, logits = engine.eval_batch(iter([batch] * 2), return_logits=True)
    torch.testing.assert_close(loss, wanted.loss)
    if engine.is_last_stage():
        is_real = inputs["attention_mask"].bool()
        torch.testing.assert_close(logits[is_real], wanted.logits[is_real])
    engine.destroy()


def test_evaluation_gives_the_full_logits_of_a_divided_sequence():
    run_on_ranks(evaluate, world=4)


def adapted_model():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(tiny_model("mixtral"), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def own_loss(output, labels):
    logits, aux_loss = output
    return logits.square().mean() + aux_loss


def train_adapters():
    plain = adapted_model().to(DEVICE)
    batch = inputs, _ = padded_batch(0)
    output = plain(**{name: each.to(DEVICE) for name, each in inputs.items()})
    (loss := own_loss((output.logits, output.aux_loss), None)).backward()
    wanted = [loss.detach(), torch.nn.utils.get_total_norm(gradients(plain).values())]
    engine = start(adapted_model(), loss_fn=own_loss, seed_layers=True, activation_checkpoint_interval=1)
    engine.module.compile(backend="eager")
    torch.testing.assert_close([engine.train_batch(iter([batch] * 2)), engine.get_global_grad_norm()], wanted)


@pytest.mark.slow
def test_compiled_adapters_train_on_a_loss_of_the_users():
    run_on_ranks(train_adapters)


def deferred_weights(family, config):
    model = tiny_model(family)
    engine = start(model, config | {"dsbackend": {"pipeline_schedule": "zero_bubble"}})
    with mock.patch.object(backward_weight, "_add_gradient", wraps=backward_weight._add_gradient) as add:
        engine.train_batch(padded_batch(seed) for seed in range(2))
    deferred = {call.args[0] for call in add.call_args_list}
    own = set(engine.module.parameters())
    return [name for name, param in model.named_parameters() if param in own - deferred and param.dim() > 1]


def test_zero_bubble_defers_the_weight_gradients_of_split_layers():
    assert run_on_ranks(deferred_weights, "llama", {"tensor_parallel": {"autotp_size": 2}}, world=4)[2:] == [[], []]


def test_zero_bubble_defers_those_of_spread_experts():
    config = {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    for names in run_on_ranks(deferred_weights, "mixtral", config, world=4)[2:]:
        assert all(name.endswith("mlp.gate.weight") for name in names)  # A router is no `nn.Linear`.


def use_the_full_model(folder):
    model, (inputs, _) = tiny_model("llama"), padded_batch(0)
    engine = start(model)
    for _ in range(2):
        engine.train_batch(padded_batch(seed) for seed in range(2))
        for use in (model.state_dict, lambda: model(**inputs), lambda: model.generate(**inputs, max_new_tokens=1)):
            with pytest.raises(UsageError, match="only its own stage"):
                use()
        model.load_state_dict(tiny_model("llama").state_dict())
        model.save_pretrained(folder / str(dist.get_rank()))


def test_the_full_model_cannot_be_used_with_other_stages_old_weights(tmp_path):
    run_on_ranks(use_the_full_model, tmp_path)


def train_on_other_samples():
    engine = start(tiny_model("llama"))
    before = [param.clone() for param in engine.module.parameters()]
    with pytest.raises(UsageError, match=r"Ranks 0 and 1 .* different inputs and different labels"):
        engine.train_batch(padded_batch(10 * dist.get_rank() + seed) for seed in range(2))
    torch.testing.assert_close(list(engine.module.parameters()), before, rtol=0, atol=0)

    inputs, labels = padded_batch(0)
    filled = ({name: torch.zeros_like(each) for name, each in inputs.items()}, labels)
    augmented = (padded_batch(1)[0], labels)
    for first, last in [
        ((inputs, None), (None, labels)),
        ((inputs, labels * 0), filled),
        ((inputs, labels), augmented),
    ]:
        engine.train_batch(iter([last if dist.get_rank() else first] * 2))
    return engine.global_steps


def test_stages_whose_iterators_disagree_are_stopped():
    assert run_on_ranks(train_on_other_samples) == [3, 3]
