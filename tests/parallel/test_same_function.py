"""Splitting a model never changes what it computes: a block that cannot be split falls back, or is refused."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dsbackend
from dsbackend import parallel
from dsbackend.config.tensor_parallel import TensorParallel
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.parallel.sequence import UlyssesSPAttentionHF
from dsbackend.parallel.tensor.auto.splitting import plan_model
from dsbackend.patching.transformers import attention_functions
from tests.parallel.test_hugging_face import GROUPED, SIZES, TOKENS, unregister_ulysses
from tests.support.integration_ranks import run_client
from tests.support.parallel_jobs import config_for, sgd
from tests.support.ranks import run_on_ranks

CPU = torch.device("cpu")
AUTOMATIC = {"tensor_parallel": {"autotp_size": 2}}

# What an MLP computes, and the form that it may have.
MLPS = {
    "elementwise": (lambda mlp, x: mlp.fc2(mlp.fc1(x).relu()), "sharded"),
    "norm": (lambda mlp, x: mlp.fc2(F.rms_norm(mlp.fc1(x), (16,))), "gathered"),
    "softmax": (lambda mlp, x: mlp.fc2(mlp.fc1(x).softmax(-1)), "gathered"),
    "only in training": (lambda mlp, x: mlp.fc2(mlp.fc1(x).softmax(-1) if mlp.training else mlp.fc1(x)), "gathered"),
    "only in eval": (lambda mlp, x: mlp.fc2(mlp.fc1(x) if mlp.training else mlp.fc1(x).flip(-1)), "gathered"),
    "replicated gate": (lambda mlp, x: mlp.fc2(mlp.fc1(x) * x.mean(-1, keepdim=True)), "gathered"),
    "second use": (lambda mlp, x: mlp.fc2(hidden := mlp.fc1(x)) + hidden.amax(-1, keepdim=True), "gathered"),
    "reads a weight": (lambda mlp, x: mlp.fc2(mlp.fc1(x)) * mlp.fc1.weight.norm(), "replicated"),
    "bypasses its layers": (lambda mlp, x: F.linear(F.linear(x, mlp.fc1.weight), mlp.fc2.weight), "replicated"),
}


class Mlp(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 8)
        self.kind = kind

    def forward(self, x):
        return MLPS[self.kind][0](self, x)


class Alibi(nn.Module):
    """Its slopes depend on which head is which, and its second argument cannot be guessed."""

    def __init__(self, slope):
        super().__init__()
        self.num_heads, self.head_dim = 4, 2
        self.slope = slope
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, distances):
        layers = self.q_proj, self.k_proj, self.v_proj
        heads = (layer(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for layer in layers)
        bias = -(self.slope ** torch.arange(self.num_heads).view(-1, 1, 1)) * distances
        return self.o_proj(F.scaled_dot_product_attention(*heads, bias).transpose(1, 2).flatten(2))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mlps = nn.ModuleDict({kind: Mlp(kind) for kind in MLPS})
        self.alibi, self.equal_slopes = Alibi(0.5), Alibi(1.0)

    def forward(self, x):
        distances = (torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]).abs()
        return sum(mlp(x) for mlp in self.mlps.values()) + self.alibi(x, distances) + self.equal_slopes(x, distances)


def forms(model, degree=2):
    plan = plan_model(model, TensorParallel(), degree, CPU)
    cut = {each.pair.name: "sharded" if each.shards_activations else "gathered" for each in plan.split}
    return {pair.name: cut.get(pair.name, "replicated") for pair in plan.pairs}


def test_each_block_gets_the_fastest_form_that_is_right():
    model = Blocks()
    state = torch.get_rng_state()
    wanted = {f"mlps.{kind}": form for kind, (_, form) in MLPS.items()}
    assert forms(model) == wanted | {"alibi": "gathered", "equal_slopes": "sharded"}
    assert torch.equal(torch.get_rng_state(), state)


def test_a_block_that_cannot_be_run_gathers():
    assert forms(Alibi(1.0)) == {"": "gathered"}


def test_a_block_with_a_hook_between_its_layers_gathers():
    model = Mlp("elementwise")
    model.fc1.register_forward_hook(lambda _module, _inputs, output: output.softmax(-1))
    assert forms(model) == {"": "gathered"}


class ChangesItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.w1, self.w2, self.w3 = nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 16)

    def forward(self, x):
        x = x + 1
        return self.w2(self.w1(x) * self.w3(x.mul_(2)))


def compile_an_input_that_changes():
    model, x = ChangesItsInput(), torch.ones(3, 8, requires_grad=True)
    dsbackend.initialize(model=nn.Sequential(model), config=config_for(0, **AUTOMATIC))
    parallel.use_mpu(None)
    model.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(x), ChangesItsInput()(x))


def test_compiled_columns_see_a_change_in_place_between_them():
    run_on_ranks(compile_an_input_that_changes)


def outputs_and_input_gradients():
    plain, x = Blocks(), torch.linspace(-2, 2, 48).view(2, 3, 8).sin().requires_grad_()
    engine = dsbackend.initialize(model=Blocks(), config=config_for(0, **AUTOMATIC))[0]
    parallel.use_mpu(None)
    for training in (True, False):
        outputs = [model.train(training)(x) for model in (engine.module, plain)]
        torch.testing.assert_close(*[(output, torch.autograd.grad(output.square().sum(), x)) for output in outputs])


def test_all_forms_match_one_process():
    run_on_ranks(outputs_and_input_gradients)


def forms_of_gemma_3n():
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("gemma3n_text", num_hidden_layers=10, num_kv_shared_layers=5)
    config.activation_sparsity_pattern = [0.95] + [0.0] * 9
    with torch.device("meta"):
        found = forms(AutoModelForCausalLM.from_config(config))
    return len(found), [name for name, form in found.items() if form != "sharded"]


def test_a_model_of_full_width_is_checked_without_weights():
    assert run_client(forms_of_gemma_3n)[0] == (20, ["model.layers.0.mlp"])


def use_state_dict():
    torch.manual_seed(0)
    model = Mlp("elementwise")
    full = copy.deepcopy(model.state_dict())
    dsbackend.initialize(model=model, config=config_for(0, **AUTOMATIC))
    state = model.state_dict()
    for use in (lambda: torch.save(state, io.BytesIO()), state["fc1.weight"].cpu().sum, state["fc2.weight"].numpy):
        with pytest.raises(UsageError, match="shard of a tensor-parallel weight"):
            use()
    for saved in (copy.deepcopy(state), full):
        nn.init.zeros_(model.fc1.weight)
        model.load_state_dict(saved)
        with parallel.gathered_slices(model.parameters()):
            torch.testing.assert_close(model.state_dict(), full)
    parallel.use_mpu(None)


def test_a_shard_never_passes_for_a_full_weight_in_a_state_dict():
    run_on_ranks(use_state_dict)


LENGTH = 12
LONG_ROPE = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 8}
LONG_ROPE |= {"short_factor": [1.0] * 2, "long_factor": [4.0] * 2}
MODELS = {
    "llama": ("llama", GROUPED),
    "window": ("mistral", GROUPED | {"sliding_window": 5}),
    "longrope": ("llama", GROUPED | {"rope_parameters": LONG_ROPE, "max_position_embeddings": 32}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8}),
    "encoder": ("bert", {"intermediate_size": 8, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
    "window on both sides": ("gemma3_text", GROUPED | {"sliding_window": 5, "use_bidirectional_attention": True}),
    "window only in the mask": (
        "phimoe",
        GROUPED | {"sliding_window": 5, "num_local_experts": 2, "intermediate_size": 16},
    ),
    "within a multimodal model": ("gemma3", GROUPED | {"sliding_window": 5}),
}
# Padding on the left, on the right, in the middle, nowhere, and over all of one rank's part.
MASK = ["000111111111", "111111111000", "111100011111", "111111111111", "111110000000"]


def hugging_face_model(kind, attention="sdpa"):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

    torch.manual_seed(0)
    family, settings = MODELS[kind]
    settings = SIZES | TOKENS | settings | {"initializer_range": 0.3, "use_cache": False}
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": SIZES | {"intermediate_size": 8}}
    config = AutoConfig.for_model(family, **settings)
    auto = AutoModelForMaskedLM if "encoder" in kind else AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=attention).train("moe" not in family)


def start_split(model, registered=None):
    mpu = UlyssesSPAttentionHF.register_with_transformers(registered or model, "sdpa", 2, 2)
    return dsbackend.initialize(model=model, optimizer=sgd(model), config=config_for(0), mpu=mpu)[0]


def split_a_padded_batch(kind):
    mask = torch.tensor([list(map(int, row)) for row in MASK])
    ids = torch.randint(2, 15, mask.shape, generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "attention_mask": mask, "position_ids": torch.arange(LENGTH).expand_as(ids)}

    def own(tensor):
        return tensor.chunk(2, 1)[dist.get_rank()]

    def logits_and_gradient(model, batch):
        logits = model(**batch).logits
        return logits, torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)[0]

    wanted, wanted_gradient = logits_and_gradient(hugging_face_model(kind), batch)
    own_batch = {name: own(value) for name, value in batch.items()}
    try:
        found, gradient = logits_and_gradient(start_split(hugging_face_model(kind)).module, own_batch)
        without_engine = hugging_face_model(kind)(**own_batch).logits
    finally:
        unregister_ulysses()
    dist.all_reduce(gradient)
    torch.testing.assert_close((found, gradient / 2), (own(wanted), wanted_gradient), rtol=1e-4, atol=1e-5)
    if kind == "llama":
        torch.testing.assert_close(without_engine, found)


@pytest.mark.parametrize("kind", MODELS)
def test_a_split_sequence_gives_every_token_its_logits(kind):
    run_client(split_a_padded_batch, kind)


def evaluate_separate_samples():
    ids = torch.arange(2, 8)[None] + dist.get_rank()
    batch = {"input_ids": ids, "attention_mask": ids < 7, "position_ids": torch.arange(6)[None]}
    wanted = hugging_face_model("llama")(**batch).logits
    found = start_split(hugging_face_model("llama")).eval()(**batch).logits
    unregister_ulysses()
    torch.testing.assert_close(found, wanted)


def test_ranks_may_evaluate_samples_of_their_own():
    run_client(evaluate_separate_samples)


def sequence_refusals():
    ids = torch.arange(2, 6)[None]
    with pytest.raises(ConfigError, match="uses 'eager'"):
        start_split(hugging_face_model("llama", "eager"), registered=hugging_face_model("llama"))
    engine = start_split(hugging_face_model("llama"))
    with pytest.raises(UsageError, match="needs `position_ids`"):
        engine(input_ids=ids)
    with pytest.raises(UsageError, match="padding mask"):
        engine(input_ids=ids, position_ids=ids, attention_mask=torch.ones(1, 1, 4, 4))
    heads = torch.zeros(1, 4, 4, 4)
    with pytest.raises(UnsupportedError, match="see later ones"):
        mask = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril(dist.get_rank())
        attention_functions()["sdpa"](engine.model.layers[0].self_attn, heads, heads, heads, mask, position_ids=ids)
    unregister_ulysses()


def test_a_sequence_split_that_would_be_wrong_is_refused():
    run_client(sequence_refusals)
