"""transformers models under automatic tensor parallelism and Ulysses, by hand and through the unmodified Trainer."""

import pytest
import torch

import dsbackend
from dsbackend import parallel
from dsbackend.sharding.spec import spec_of
from tests.support.integration_ranks import arguments, auto_config, run_client
from tests.support.parallel_jobs import (
    LENGTH,
    VOCABULARY,
    assert_same,
    config_for,
    refusal,
    sgd,
    train_engine,
    train_plain,
)
from tests.support.strict import strict_transport

slow = pytest.mark.slow
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
GROUPED = {"intermediate_size": 21, "num_key_value_heads": 2}
TOKENS = {"pad_token_id": 15, "bos_token_id": 0, "eos_token_id": 1}
# Each family's settings, and the width that one layer's output has on the first rank: half, unless it is gathered.
FAMILIES = {
    "llama": (GROUPED | {"attention_bias": True, "mlp_bias": True}, "q_proj", 8),
    "qwen3": (GROUPED | {"head_dim": 6, "num_key_value_heads": 1, "tie_word_embeddings": True}, "q_proj", 12),
    "phi3": (GROUPED, "qkv_proj", 16),
    "gpt2": ({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, "c_attn", 24),
    "olmo2": (GROUPED, "q_proj", 16),
    "gemma2": (GROUPED | {"head_dim": 4, "sliding_window": 3}, "q_proj", 8),
    "gpt_neox": ({"intermediate_size": 21}, "query_key_value", 24),
    "opt": ({"ffn_dim": 21, "word_embed_proj_dim": 16, "dropout": 0.0}, "q_proj", 8),
    "mixtral": (GROUPED | {"num_local_experts": 2, "intermediate_size": 16}, "q_proj", 8),
    "mistral": (GROUPED | {"sliding_window": 3}, "q_proj", 8),
}


def build(family, lora=False, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = SIZES | TOKENS | FAMILIES[family][0] | {"initializer_range": 0.2, "use_cache": False} | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).train()
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def causal_loss(model, ids, _labels):
    return model(input_ids=ids, labels=ids).loss


def train_split(family, stage, lora=False, fused=False, **options):
    with strict_transport():
        model, widths = build(family, lora), set()
        layer = next(module for name, module in model.named_modules() if name.endswith(FAMILIES[family][1]))
        config = config_for(stage, tensor_parallel={"autotp_size": 2, **options}, dsbackend={"fused_kernels": fused})
        engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=config)[0]
        layer.register_forward_hook(lambda _module, _inputs, output: widths.add(output.shape[-1]))
        outcome = train_engine(engine, causal_loss)
    parallel.use_mpu(None)
    sliced = [name for name, param in model.named_parameters() if spec_of(param).shards]
    return outcome, train_plain(build(family, lora), causal_loss, 1), widths, sliced


@pytest.mark.parametrize(
    ("family", "stage"),
    [("llama", 0), ("qwen3", 3), ("phi3", 2), ("gpt2", 1), ("olmo2", 1)]
    + [pytest.param(family, 3, marks=slow) for family in ("gemma2", "gpt_neox", "opt", "mixtral")],
)
def test_families_match_one_process(family, stage):
    outcomes, wanted, widths, sliced = zip(*run_client(train_split, family, stage), strict=True)

    assert_same(outcomes, wanted[0])
    assert widths[0] == {FAMILIES[family][2]}
    assert any(FAMILIES[family][1] in name for name in sliced[0])


@slow
def test_lora_adapters_are_split_with_their_layers():
    outcomes, wanted, _, sliced = zip(*run_client(train_split, "llama", 2, lora=True), strict=True)

    assert_same(outcomes, wanted[0])
    assert any("q_proj.lora_B" in name for name in sliced[0])
    assert any("o_proj.lora_A" in name for name in sliced[0])


@pytest.mark.parametrize(("family", "stage"), [("llama", 3), ("gpt2", 1)])
def test_fused_kernels_run_on_the_slices(family, stage):
    outcomes, wanted, *_ = zip(*run_client(train_split, family, stage, fused=True), strict=True)

    assert_same(outcomes, wanted[0])


def adapter_masks():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(build("llama"), LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5))
    engine = dsbackend.initialize(model=model, config=config_for(0, tensor_parallel={"autotp_size": 2}))[0]
    masks = {}
    for name, module in model.named_modules():
        if name.endswith("lora_dropout.default") and ".layers.0." in name:
            layer = name.split(".")[-3]
            module.register_forward_hook(lambda _m, _x, out, layer=layer: masks.update({layer: (out == 0).tolist()}))
    engine(torch.arange(2, 8)[None])
    parallel.use_mpu(None)
    return masks, torch.rand(()).item()


@slow
def test_adapter_dropout_differs_by_rank_just_where_its_input_is_split():
    (first, first_draw), (second, second_draw) = run_client(adapter_masks)
    assert len(first) == 7
    assert {layer for layer in first if first[layer] != second[layer]} == {"o_proj", "down_proj"}
    assert first_draw == second_draw


def test_the_head_may_keep_its_logits_split():
    outcomes, wanted, _, sliced = zip(*run_client(train_split, "gpt2", 0, vocab_parallel_lm_head=True), strict=True)

    assert_same(outcomes, wanted[0])
    assert "transformer.wte.weight" in sliced[0]


def generate_and_score():
    ids = torch.arange(2, 8)[None]
    results = []
    for size in (1, 2):
        config = config_for(0, tensor_parallel={"autotp_size": size})
        engine = dsbackend.initialize(model=build("llama", use_cache=True).eval(), config=config)[0]
        results.append((engine(ids).logits.detach(), engine.generate(ids, max_new_tokens=4, do_sample=False)))
    parallel.use_mpu(None)
    return results


def test_logits_are_whole_and_generation_works():
    for whole, split in run_client(generate_and_score):
        torch.testing.assert_close(split, whole)


def unregister_ulysses():
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    del ALL_ATTENTION_FUNCTIONS["sdpa"]
    parallel.use_mpu(None)


def train_on_parts(family, stage, positions, **changes):
    positions = torch.tensor(positions).expand(2, -1)

    def whole_loss(model, ids, labels):
        return model(input_ids=ids, position_ids=positions, labels=labels, shift_labels=labels).loss

    def own_loss(engine, *batch):
        ids, labels, own = (tensor.chunk(2, 1)[engine.global_rank].contiguous() for tensor in (*batch, positions))
        return engine(input_ids=ids, position_ids=own, labels=labels, shift_labels=labels).loss / 2

    wanted = train_plain(build(family, **changes), whole_loss, 1)
    with strict_transport():
        model = build(family, **changes)
        model.gradient_checkpointing_enable()
        mpu = dsbackend.sequence.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, 2)
        engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=config_for(stage), mpu=mpu)[0]
        outcome = train_engine(engine, own_loss)
    unregister_ulysses()
    return outcome, wanted


@pytest.mark.parametrize(
    ("family", "stage", "positions", "changes"),
    [
        ("llama", 3, list(range(LENGTH)), {"num_key_value_heads": 1}),
        ("llama", 2, [0, 1, 2, 0, 1, 2, 3, 4], {}),
        ("mistral", 0, list(range(LENGTH)), {}),
    ],
    ids=["one key head", "packed documents", "sliding window"],
)
def test_ulysses_matches_one_process(family, stage, positions, changes):
    outcomes, wanted = zip(*run_client(train_on_parts, family, stage, positions, **changes), strict=True)

    assert_same(outcomes, wanted[0])


def ulysses_refusals():
    register = dsbackend.sequence.UlyssesSPAttentionHF.register_with_transformers
    return refusal(register, build("llama"), "sdpa", 4, 1)


def test_ulysses_lists_the_degrees_that_work():
    for message in run_client(ulysses_refusals):
        assert "Use one of [1, 2]" in message


def run_trainer(folder, kind, stage):
    """Two steps, each of which takes all the rows, so their order does not matter."""
    from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig
    from safetensors.torch import load_file
    from transformers import Trainer, TrainingArguments

    rows = torch.randint(VOCABULARY, (4, LENGTH), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row, "position_ids": torch.arange(LENGTH)} for row in rows]
    config, options = auto_config(stage), {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    if kind == "tensor":
        config["tensor_parallel"] = {"autotp_size": 2}
    else:
        handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
        options["parallelism_config"] = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
    plain = build("llama")
    plain.save_pretrained(folder / "start")
    torch.distributed.barrier()

    optimizer, norms = torch.optim.SGD(plain.parameters(), lr=0.1), []
    for _ in range(2):
        plain(input_ids=rows, labels=rows).loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()

    # transformers refuses to load under both ZeRO-3 and tensor parallelism, so that model comes before the arguments.
    early = build("llama") if kind == "tensor" else None
    args = arguments(TrainingArguments, folder / "end", config, max_steps=2, **options)
    trainer = Trainer(early or type(plain).from_pretrained(folder / "start"), args, train_dataset=data)
    trainer.train()
    trainer.save_model()
    torch.distributed.barrier()
    unregister_ulysses() if kind == "sequence" else parallel.use_mpu(None)
    logged = [row["grad_norm"] for row in trainer.state.log_history if "loss" in row]
    return (logged, load_file(folder / "end" / "model.safetensors")), (norms, dict(plain.state_dict()))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("kind", ["tensor", "sequence"])
def test_the_trainer_trains_and_saves_the_whole_model(kind, stage, tmp_path):
    for found, wanted in run_client(run_trainer, tmp_path, kind, stage):
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
