"""A model with the kernels on against the same model with them off."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsbackend.errors import ConfigError, UsageError
from dsbackend.fused import KERNELS, apply_fused_kernels
from dsbackend_kernels import use_backend
from tests.fused.tiny_models import VOCABULARY, batch, gradients, tiny_model
from tests.support.ranks import DEVICE

LOSSES = {"cross_entropy": 1, "linear_cross_entropy": 1}
LLAMA = {"rms_norm": 5, "swiglu": 2, "rotary": 2, **LOSSES}
REPLACED = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": {**LLAMA, "rms_norm": 9},
    "gemma": {"rms_norm": 5, "geglu": 2, "rotary": 2, **LOSSES},
    "gemma2": {"rms_norm": 9, "geglu": 2, "rotary": 2, **LOSSES},
    "gpt2": {"layer_norm": 5, "bias_gelu": 2, **LOSSES},
    "bert": {"layer_norm": 6, "bias_gelu": 3, "bias_dropout_add": 4, "cross_entropy": 1},
}


def twins(family, **settings):
    plain, fused = tiny_model(family, **settings), tiny_model(family, **settings)
    assert apply_fused_kernels(fused, True) == REPLACED[family]
    return plain, fused


def train(model, steps=3, device="cpu"):
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)  # Adam would hide a wrongly scaled gradient.
    torch.manual_seed(1)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(model(**batch(step, device)).loss)
        losses[-1].backward()
        optimizer.step()
    return losses, model.state_dict()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.largest = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(operator.name())
        result = operator(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("family", REPLACED)
def test_training_follows_the_unfused_run(family):
    plain, fused = twins(family)  # GPT-2 and BERT have dropout, which on the CPU draws the same masks.
    torch.testing.assert_close(train(fused), train(plain), rtol=1e-5, atol=2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_training_on_triton_follows_the_unfused_run(family):
    plain, fused = twins(family, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    with use_backend("triton"):
        torch.testing.assert_close(train(fused, 1, DEVICE), train(plain, 1, DEVICE), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_low_precision_gradients_are_as_close_to_fp32_as_the_unfused_ones(family, precision):
    def flat_gradient(model, dtype, autocast=False):
        with torch.autocast("cpu", enabled=autocast):
            loss = model.to(dtype)(**batch()).loss
        (loss * 128).backward()
        return torch.cat([grad.flatten().float() for grad in gradients(model).values()])

    settings = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    exact = flat_gradient(tiny_model(family, **settings), torch.float32)
    options = (torch.float32, True) if precision == "autocast" else (getattr(torch, precision),)
    plain, fused = ((flat_gradient(model, *options) - exact).norm() for model in twins(family, **settings))
    assert fused < 1.25 * plain


@pytest.mark.usefixtures("cpp_kernels")
def test_the_kernels_run_and_only_in_the_model_that_asked():
    plain, fused = twins("llama")
    for model, expected in [(fused, {"norm", "activation", "rotary", "cross"}), (plain, set())]:
        with Recorder() as recorder:
            model(**batch()).loss.backward()
        ours = [name.removeprefix("dsbackend::") for name in recorder.operators if name.startswith("dsbackend::")]
        assert {name.split("_")[0] for name in ours} - {"scale"} == expected


def test_a_training_step_never_holds_all_the_logits(monkeypatch):
    monkeypatch.setattr("dsbackend_kernels.losses.linear.chunk_rows", lambda weight: 16)
    _, fused = twins("llama", vocab_size=1000)
    tokens = torch.randint(1000, (8, 9))
    with Recorder() as recorder:
        output = fused(input_ids=tokens, labels=tokens)
        output.loss.backward()
    assert output.logits.shape == (8, 9, 1000)
    assert recorder.largest == fused.lm_head.weight.numel()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_logits_read_in_a_training_step_have_their_values_and_gradients(family):
    results = []
    for model in twins(family):
        output = model(**batch())
        (output.loss + output["logits"][:, 1:].square().mean() + output[1].mean()).backward()
        kept = output.logits.detach()
        copies = [kept.numpy(), kept.tolist(), pickle.loads(pickle.dumps(kept)), kept.argmax(-1)]
        results.append((copies, gradients(model)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=2e-6)


def test_logits_first_read_after_backward_are_an_error_not_stale():
    _, fused = twins("llama")
    output = fused(**batch())
    output.loss.backward()
    kept = output.logits.detach()
    with pytest.raises(UsageError, match="read before backward"):
        kept.sum()


@pytest.mark.parametrize("change", ["update", "one weight", "through data"])
def test_logits_first_read_after_the_head_has_changed_are_an_error(change, monkeypatch):
    monkeypatch.setattr("dsbackend.fused.logits._SAMPLE_NUMEL", 100)
    _, fused = twins("llama")
    kept, weight = fused(**batch()).logits, fused.lm_head.weight
    fused(**batch()).loss.backward()
    with torch.no_grad():
        if change == "update":
            torch.optim.SGD(fused.parameters(), lr=1e-4).step()
        else:
            (weight[3, 5] if change == "one weight" else weight.data[3]).add_(1)
    with pytest.raises(UsageError, match="linear_cross_entropy"):
        kept.sum()


def test_detached_logits_outlive_an_update_and_can_be_exported():
    plain, fused = twins("llama")
    output, other = fused(**batch()), fused(**batch())
    with torch.no_grad():
        exported = torch.from_dlpack(other.logits.detach())
    kept = output.logits.detach()
    output.loss.backward()
    torch.optim.SGD(fused.parameters(), lr=0.5).step()
    torch.testing.assert_close([kept, exported], [plain(**batch()).logits] * 2, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_hooks_on_logits_see_the_gradient_of_every_loss(family):
    results = []
    for model in twins(family):
        output = model(**batch(), num_items_in_batch=torch.tensor(7))
        output.logits.register_hook(lambda grad: grad * (torch.arange(9) > 5)[:, None])
        output.logits.retain_grad()
        (3 * output.loss + output.logits.square().mean()).backward()
        results.append((output.logits.grad, gradients(model)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"num_items_in_batch": 7},
        {"shift_labels": batch(5)["labels"]},
        {"ignore_index": 7, "labels": batch()["input_ids"].clamp(min=7, max=40)},
        {"return_dict": False},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("selection", [["cross_entropy"], ["linear_cross_entropy"]])
def test_the_loss_options_of_transformers(options, selection):
    plain, fused = tiny_model("llama"), tiny_model("llama")
    assert apply_fused_kernels(fused, selection) == {selection[0]: 1}
    losses = [model(**batch() | options)[0] for model in (plain, fused)]
    for loss in losses:
        loss.backward()
    torch.testing.assert_close((losses[1], gradients(fused)), (losses[0], gradients(plain)))


def test_evaluation_and_generation_get_ordinary_logits():
    plain, fused = (model.eval() for model in twins("llama"))
    logits = fused(**batch()).logits
    assert type(logits) is torch.Tensor
    torch.testing.assert_close(logits, plain(**batch()).logits)
    options = {"input_ids": batch()["input_ids"], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(fused.generate(**options), plain.generate(**options))


def test_hooks_and_losses_added_later_still_take_effect():
    models = twins("gpt2")
    for model in models:
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
        model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda module, inputs, output: output + 1)
        model.transformer.h[1].mlp.act.register_forward_hook(lambda module, inputs, output: -output)
    torch.testing.assert_close(*(train(model, steps=1) for model in models))

    _, fused = twins("llama")
    fused.loss_function = lambda logits, **_: logits.new_tensor(logits.shape[-1])
    assert fused(**batch()).loss == VOCABULARY


def test_lora_and_activation_checkpointing():
    import peft

    results = []
    for is_fused in (False, True):
        config = peft.LoraConfig(target_modules=["q_proj", "gate_proj", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(tiny_model("llama"), config)
        model.activation_checkpointing_enable()
        assert apply_fused_kernels(model, is_fused) == (LLAMA if is_fused else {})
        results.append(train(model, steps=2))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_model_keeps_its_parameters_and_can_be_copied_and_saved(family, tmp_path):
    model = tiny_model(family).eval()
    before = [*model.named_modules(), *model.named_parameters(), repr(model), inspect.signature(model.forward)]
    assert apply_fused_kernels(model, True) == apply_fused_kernels(model, True) == REPLACED[family]
    assert [*model.named_modules(), *model.named_parameters(), repr(model), inspect.signature(model.forward)] == before

    expected = model(**batch()).loss
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path)]
    with torch.no_grad():
        for param in model.parameters():
            param.zero_()  # A copy that still used the original's modules would now show it.
    for other in copies:
        torch.testing.assert_close(other(**batch()).loss, expected)


def test_a_model_that_scales_its_logits_keeps_its_own_head():
    plain, fused = (tiny_model("granite", logits_scaling=3.0) for _ in range(2))
    assert "linear_cross_entropy" not in apply_fused_kernels(fused, True)
    torch.testing.assert_close(train(fused, steps=1), train(plain, steps=1))


def test_a_model_without_weights_is_recognised():
    with torch.device("meta"):
        assert apply_fused_kernels(tiny_model("llama"), KERNELS) == LLAMA


def test_an_unknown_name_is_refused_before_anything_changes():
    model = tiny_model("llama")
    with pytest.raises(ConfigError, match=r"'rmsnorm', but .* rms_norm"):
        apply_fused_kernels(model, ["swiglu", "rmsnorm"])
    assert not any("forward" in vars(module) for module in model.modules())
