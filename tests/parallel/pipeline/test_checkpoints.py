"""Resuming at another number of stages, merging, importing from DeepSpeed, and the Hugging Face helper."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dsbackend
from dsbackend import checkpoint
from dsbackend.patching.forwards import list_patches
from dsbackend.pipe import from_causal_lm
from tests.support.pipeline_jobs import Job, assert_same, loss_fn, make_layers, on_plain_torch, weights_of
from tests.support.ranks import Ranks, run_on_ranks, run_on_redirected_ranks
from tests.support.real_deepspeed import use_real_deepspeed


def train_and_save(job, folder):
    engine = job.start()
    job.train(engine, range(2))
    engine.save_checkpoint(folder)


def resume(job, folder):
    engine = job.start()
    engine.load_checkpoint(folder)
    assert engine.global_steps == 2
    return job.train(engine, range(2, 4)), weights_of(engine), engine.get_global_grad_norm().item()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    job, folder = Job(zero=1, optimizer="AdamW", steps=2), tmp_path_factory.mktemp("pipeline")
    run_on_ranks(train_and_save, job, folder)
    return job, folder


@pytest.mark.parametrize(("schedule", "stages", "zero"), [("1f1b", 4, 0), ("interleaved", 2, 3), ("dualpipev", 2, 2)])
def test_resume_with_other_stages(saved, schedule, stages, zero):
    job, folder = saved
    losses, weights, norm = on_plain_torch(replace(job, steps=4))
    results = run_on_ranks(resume, replace(job, schedule=schedule, stages=stages, zero=zero), folder, world=stages)
    assert_same(results, (losses[2:], weights, norm))


def test_merging_gives_the_sequential_model(saved, tmp_path):
    job, folder = saved
    checkpoint.merge(folder, tmp_path / "model.safetensors")
    model = nn.Sequential(*make_layers())
    missing, unexpected = model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert not unexpected
    assert set(missing) <= {"8.weight"}  # It is "0.weight".
    torch.testing.assert_close(model.state_dict(), on_plain_torch(job)[1])


def unembed(module, hidden):
    return hidden @ module.weight.t()


def tied_embedding(pipe):
    """Its second use has no layer file."""
    layers = [pipe.TiedLayerSpec("embed", nn.Embedding, 17, 6), *(pipe.LayerSpec(nn.Linear, 6, 6) for _ in range(3))]
    return [*layers, torch.tanh, pipe.TiedLayerSpec("embed", nn.Embedding, 17, 6, forward_fn=unembed)]


def partly_tied(pipe):
    """Each stage trains its own copy of the bias."""
    tied = [pipe.TiedLayerSpec("twice", nn.Linear, 6, 6) for _ in range(2)]
    return [
        pipe.LayerSpec(nn.Embedding, 17, 6),
        tied[0],
        torch.tanh,
        torch.tanh,
        tied[1],
        pipe.LayerSpec(nn.Linear, 6, 17),
    ]


def train_on_either(folder, layers, stages, zero, saves, sections=(), **load_options):
    """Three steps after the checkpoint, which this call saves or loads."""
    import deepspeed

    module = deepspeed.pipe.PipelineModule(
        layers(deepspeed.pipe), num_stages=stages, loss_fn=loss_fn, partition_method="uniform"
    )
    job, optimizer = Job(zero=zero, clipping=0.0), torch.optim.Adam([{"params": module.parameters()}], lr=0.05)
    config = {**job.config(), "zero_optimization": {"stage": zero}, **dict(sections)}
    del config["log_level"]
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    if saves:
        job.train(engine, range(2))
        engine.save_checkpoint(str(folder))
    else:
        engine.load_checkpoint(str(folder), **load_options)
    return job.train(engine, range(2, 5))


def saved_by_deepspeed(folder, layers, zero, **options):
    with Ranks(2, setup=use_real_deepspeed) as ranks:
        return ranks.run(train_on_either, folder, layers, 2, zero, saves=True, **options)[0]


@pytest.mark.parametrize(
    ("layers", "zero", "stages"),
    [
        (tied_embedding, 1, 4),
        pytest.param(tied_embedding, 0, 4, marks=pytest.mark.slow),
        pytest.param(partly_tied, 1, 2, marks=pytest.mark.slow),
    ],
)
def test_deepspeeds_checkpoint_resumes(layers, zero, stages, tmp_path):
    expected = saved_by_deepspeed(tmp_path, layers, zero)
    for losses in run_on_redirected_ranks(train_on_either, tmp_path, layers, stages, 2, saves=False, world=stages):
        assert losses == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [tied_embedding, partly_tied])
def test_deepspeeds_fp16_masters_find_their_tied_layers_at_stage_0(layers, tmp_path):
    fp16 = {"fp16": {"enabled": True, "loss_scale": 1}}
    expected = saved_by_deepspeed(tmp_path, layers, 0, sections=fp16)
    for losses in run_on_redirected_ranks(train_on_either, tmp_path, layers, 2, 0, saves=False, sections=fp16):
        assert losses == pytest.approx(expected, abs=5e-3)  # A few roundings of fp16.


@pytest.mark.slow
def test_fp32_state_of_a_partly_tied_layer_is_refused_at_stage_0_and_its_weights_load(tmp_path):
    expected = saved_by_deepspeed(tmp_path, partly_tied, 0)
    resume = partial(run_on_redirected_ranks, train_on_either, tmp_path, partly_tied, 2, 0, saves=False)
    with pytest.raises(Exception, match="parameters that no two stages share"):
        resume()
    assert resume(load_optimizer_states=False)[0][0] == pytest.approx(expected[0], abs=1e-5)


def resume_with_seeded_dropout(folder):
    def start():
        torch.manual_seed(0)
        layers = [nn.Embedding(17, 6), nn.Dropout(), nn.Dropout(), nn.Linear(6, 17)]
        return Job(options={"seed_layers": True}).start(layers)

    job, saving, loading = Job(), start(), start()
    job.train(saving, range(2))
    saving.save_checkpoint(folder)
    loading.load_checkpoint(folder)
    return job.train(saving, range(2, 4)), job.train(loading, range(2, 4))


def test_seeded_dropout_goes_on_where_it_was(tmp_path):
    for undisturbed, resumed in run_on_ranks(resume_with_seeded_dropout, tmp_path):
        assert resumed == undisturbed


def tiny_model(kind, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "head_dim": 8, "vocab_size": 17}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads, **tokens, **settings))


def padded_batches(step):
    for tokens, _ in Job(lengths=((7, 4),)).batches(step, 0):
        mask = torch.ones_like(tokens)
        mask[0, :2] = 0
        yield (tokens, mask), tokens.masked_fill(mask == 0, -100)


def fine_tune(job, is_tied, folder):
    module = from_causal_lm(tiny_model("llama", tie_word_embeddings=is_tied), num_stages=2)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    engine, *_ = dsbackend.initialize(model=module, optimizer=optimizer, config=job.config())
    for step in range(2):
        engine.train_batch(padded_batches(step))
    is_fused = ["fused kernels"] in list_patches(module).values()
    assert is_fused == ("fused_kernels" in job.config()["dsbackend"])
    engine.save_checkpoint(folder)


FUSED = {"dsbackend": {"pipeline_schedule": "zero_bubble", "fused_kernels": True}}
RECOMPUTED = {"pipeline": {"activation_checkpoint_interval": 1}}


@pytest.mark.parametrize(
    ("job", "is_tied"),
    [
        pytest.param(Job("zero_bubble", zero=3), True, id="zero_bubble"),
        pytest.param(Job("interleaved", zero=1), False, id="interleaved"),
        pytest.param(Job(zero=2, sections=FUSED), True, id="fused"),
        pytest.param(Job(zero=3, sections=FUSED | RECOMPUTED), False, id="recomputed"),
    ],
)
def test_a_merged_llama_loads_with_from_pretrained(job, is_tied, tmp_path):
    run_on_ranks(fine_tune, replace(job, clipping=0.0), is_tied, tmp_path / "saved")
    checkpoint.merge(tmp_path / "saved", tmp_path / "merged")

    model = tiny_model("llama", tie_word_embeddings=is_tied)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(2):
        for (tokens, mask), labels in padded_batches(step):
            (model(input_ids=tokens, attention_mask=mask, labels=labels).loss / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "merged").state_dict(), model.state_dict())
