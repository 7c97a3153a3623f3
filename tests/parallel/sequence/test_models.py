"""transformers models under a ring, and in the gathered form, give the logits and gradients of one process."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend import parallel
from dsbackend.device.current import select_device
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.parallel.sequence import UlyssesSPAttentionHF
from dsbackend.patching.transformers import IS_SPLIT, attention_functions, next_tokens
from tests.parallel.test_hugging_face import GROUPED, SIZES, TOKENS
from tests.support.families import padded_batch, tiny_model
from tests.support.integration_ranks import arguments, auto_config, run_client, run_client_on_gpu, use_redirect_offline
from tests.support.parallel_jobs import config_for, sgd
from tests.support.ranks import run_on_pool
from tests.support.strict import strict_transport

slow = pytest.mark.slow
LENGTH = 12
THREE_HEADS = GROUPED | {"hidden_size": 12, "num_attention_heads": 3, "num_key_value_heads": 1}
WINDOWED = GROUPED | {"sliding_window": 5, "head_dim": 4}
NO_DROPOUT = {"dropout": 0.0, "dropout_rate": 0.0, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "init_std": 0.3}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 0, "head_dim": 4}
LINEAR |= {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
# The family, its head, and its settings.
MODELS = {
    "llama": ("llama", "CausalLM", GROUPED),
    "three heads": ("llama", "CausalLM", THREE_HEADS),
    "mistral": ("mistral", "CausalLM", WINDOWED),
    "bert": ("bert", "MaskedLM", {"intermediate_size": 8}),
    "modernbert": ("modernbert", "MaskedLM", {"intermediate_size": 8, "local_attention": 6, "cls_token_id": 0}),
    "gpt-oss": (
        "gpt_oss",
        "CausalLM",
        WINDOWED | {"num_local_experts": 2, "intermediate_size": 8, "num_experts_per_tok": 2},
    ),
    "soft cap": ("gemma2", "CausalLM", WINDOWED | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
    "bart's decoder": ("bart", "CausalLM", BART | {"decoder_attention_heads": 4}),
    "bart": ("bart", "Seq2SeqLM", BART | {"decoder_attention_heads": 4}),
    "t5": ("t5", "Seq2SeqLM", {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 0}),
    "linear attention": ("qwen3_next", "CausalLM", GROUPED | LINEAR),
    "classifier": ("bert", "SequenceClassification", {"intermediate_size": 8}),
}


def build(kind):
    import transformers

    torch.manual_seed(0)
    family, head, settings = MODELS[kind]
    settings = SIZES | TOKENS | NO_DROPOUT | {"initializer_range": 0.3, "use_cache": False} | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def batch_of(layout):
    ids = torch.randint(2, 15, (3, LENGTH), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "position_ids": torch.arange(LENGTH).expand_as(ids)}
    if layout == "packed":
        rows = [(5, 7), (12,), (2, 3, 4, 3)]
        batch["position_ids"] = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in rows])
    if layout == "padded":
        rows = ["111111111000", "111100011111", "001111111111"]
        batch["attention_mask"] = torch.tensor([list(map(int, row)) for row in rows])
    return batch


def own(tensor):
    return tensor.chunk(dist.get_world_size(), 1)[dist.get_rank()].contiguous()


@contextmanager
def leaving_no_registration():
    try:
        yield
    finally:
        for name, function in list(attention_functions().items()):
            if isinstance(function, UlyssesSPAttentionHF):
                del attention_functions()[name]
        parallel.use_mpu(None)


def start(model, ring_size=None, stage=0, registers=True):
    degree, config = (
        dist.get_world_size(),
        config_for(stage, gradient_accumulation_steps=1, dsbackend={"ring_size": ring_size}),
    )
    mpu = None
    if registers:
        name = "sdpa" if model.config.model_type == "gpt_oss" else model.config._attn_implementation
        mpu = UlyssesSPAttentionHF.register_with_transformers(model, name, degree, 2)
    else:
        config |= {"sequence_parallel_size": degree, "data_parallel_size": 1}
    return dsbackend.initialize(model=model, optimizer=sgd(model), config=config, mpu=mpu)[0]


def loss_and_logits(model, batch):
    """Only real tokens count, since eager attention gives padding on the left the mean of all values."""
    logits = model(**batch).logits
    if "attention_mask" in batch:
        logits = logits * batch["attention_mask"][..., None]
    return logits.sin().sum() / 100, logits


def compare(kind, layouts, ring_size=None, stage=0, recomputes=False, compiles=False, registers=True):
    """Returns whether the layers were split."""
    batches, plain, model, wanted = list(map(batch_of, layouts)), build(kind), build(kind), []
    for batch in batches:
        if model.config.is_encoder_decoder:
            batch |= {"labels": batch.pop("position_ids").flip(1) + 2}
        loss, logits = loss_and_logits(plain, batch)
        wanted.append(own(logits))
        loss.backward()
    if recomputes:
        model.gradient_checkpointing_enable()
    device = select_device()
    with leaving_no_registration(), strict_transport() if device.type == "cpu" else nullcontext():
        engine = start(model, ring_size, stage, registers)
        for block in model.model.layers if compiles else ():
            block.compile(fullgraph=True, backend="aot_eager")
        # All forwards come first, so that each recomputation has to find its own batch's documents.
        results = [loss_and_logits(engine, {name: own(batch[name]).to(device) for name in batch}) for batch in batches]
        engine.backward(sum(loss for loss, _ in results))
        found = {name: dsbackend.utils.safe_get_full_grad(param) for name, param in model.named_parameters()}
        if not registers:
            torch.testing.assert_close(own(loss_and_logits(plain, batches[0])[1]), wanted[0])
    torch.testing.assert_close([logits for _, logits in results], wanted, rtol=1e-4, atol=2e-5, check_device=False)
    gradients = {name: param.grad for name, param in plain.named_parameters() if param.grad is not None}
    torch.testing.assert_close({name: found[name].cpu() for name in gradients}, gradients, rtol=1e-3, atol=2e-5)
    return getattr(model, IS_SPLIT)


ALL = ("plain", "packed", "padded")


@pytest.mark.parametrize(
    ("kind", "layouts", "options"),
    [
        ("mistral", ALL, {"ring_size": 2, "registers": False}),
        ("modernbert", ALL, {"ring_size": 2, "recomputes": True}),
        ("gpt-oss", ALL, {}),
        pytest.param("gpt-oss", ALL, {"ring_size": 2, "stage": 3}, marks=slow),
        pytest.param("modernbert", ["padded"], {}, marks=slow),
        pytest.param("bert", ALL, {"ring_size": 2}, marks=slow),
        pytest.param("soft cap", ALL, {"ring_size": 2}, marks=slow),
    ],
)
def test_split_layers_match_one_process(kind, layouts, options):
    assert all(run_client(compare, kind, layouts, **options))


@pytest.mark.gpu
def test_a_ring_trains_on_the_device():
    assert all(run_client_on_gpu(compare, "three heads", ALL, stage=3, recomputes=True))


def bytes_of_masks():
    with leaving_no_registration():
        engine, sizes = start(build("mistral")), set()
        engine.model.layers[0].register_forward_pre_hook(
            lambda _layer, _args, kwargs: sizes.add(kwargs["attention_mask"].untyped_storage().nbytes()),
            with_kwargs=True,
        )
        for layout in ALL:
            engine(**{name: own(value) for name, value in batch_of(layout).items()})
    return sizes


def test_the_model_builds_no_mask_of_its_tokens_squared():
    assert run_client(bytes_of_masks) == [{1}, {1}]


def start_again_without_a_split():
    model, batch = build("llama"), batch_of("plain")
    wanted = model(**batch).logits
    with leaving_no_registration():
        start(model, registers=False)
        engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=config_for(0))[0]
        torch.testing.assert_close(engine(**batch).logits, wanted)


def test_the_configs_split_ends_with_its_engine():
    run_client(start_again_without_a_split)


def score_with_a_reference_model():
    batch = batch_of("packed")
    wanted = own(build("llama")(**batch).logits)
    with leaving_no_registration():
        start(build("llama"), ring_size=2)
        reference = dsbackend.initialize(model=build("llama"), config=config_for(0, dsbackend={"ring_size": 2}))[0]
        found = reference(**{name: own(value) for name, value in batch.items()}).logits
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)


def test_a_reference_model_with_the_same_config_joins_the_ring():
    run_client(score_with_a_reference_model)


@slow
@pytest.mark.parametrize(("world", "ring_size"), [(3, None), (4, 2), (4, 4), (6, None)])
def test_any_degree_matches_one_process(world, ring_size):
    options = {"ring_size": ring_size, "stage": 3, "recomputes": True}
    assert all(run_on_pool(world, use_redirect_offline, compare, ("mistral", ALL), options))


@pytest.mark.parametrize(("kind", "layouts"), [("three heads", ["packed"]), pytest.param("llama", ALL, marks=slow)])
def test_a_block_compiles_whole(kind, layouts):
    run_client(compare, kind, layouts, compiles=True)


@pytest.mark.parametrize(
    "kind", ["t5", "bart's decoder", pytest.param("bart", marks=slow), pytest.param("linear attention", marks=slow)]
)
def test_layers_that_cannot_be_split_run_on_the_gathered_sequence(kind):
    assert not any(run_client(compare, kind, ["plain", "padded"], stage=3, recomputes=True))


def refusals():
    with leaving_no_registration():
        with pytest.raises(ConfigError, match=r"ring_size.*degree above 1"):
            dsbackend.initialize(model=build("llama"), config=config_for(0, dsbackend={"ring_size": 2}))
        with pytest.raises(ConfigError, match=r"ring_size is 1.*3 attention heads.*one of \[2\]"):
            start(build("three heads"), ring_size=1)
        with pytest.raises(ConfigError, match=r"ring_size is 3.*one of \[1, 2\]"):
            start(build("llama"), ring_size=3)
        with pytest.raises(UnsupportedError, match="pools over"):
            start(build("classifier"))
        with pytest.raises(ConfigError, match="No ring can split"):
            start(build("bart's decoder"), ring_size=2)
        start(build("bart's decoder"))
        with pytest.raises(UsageError, match="Pass it to `initialize` too"):
            build("bart's decoder")(**batch_of("plain"))


def test_what_cannot_work_is_refused():
    run_client(refusals)


def compare_router_losses(family):
    """With summed gradients, a rank's loss is either a share of the sequence's or a mean that the caller weights."""
    inputs, labels = padded_batch(0)
    inputs["position_ids"] = torch.arange(labels.shape[1]).expand_as(labels)
    plain, model, targets = tiny_model(family), tiny_model(family), next_tokens(labels)
    wanted = plain(**inputs, labels=labels, use_cache=False)
    wanted.loss.backward()
    device, count = select_device(), (targets != -100).sum()
    batch = {
        name: own(each).to(device) for name, each in (inputs | {"labels": labels, "shift_labels": targets}).items()
    }
    with leaving_no_registration():
        engine = start(model)
        for is_share in (True, False):
            output = engine(**batch, use_cache=False, **{"num_items_in_batch": count.item()} if is_share else {})
            torch.testing.assert_close(output.aux_loss.cpu() * (2 if is_share else 1), wanted.aux_loss)
            engine.backward(output.loss * (1 if is_share else ((own(targets) != -100).sum() / count).item()))
            for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(dsbackend.utils.safe_get_full_grad(param).cpu(), expected.grad)
            engine.zero_grad()
        samples = padded_batch(dist.get_rank())[0] | {"position_ids": inputs["position_ids"], "use_cache": False}
        found = engine(**{name: each.to(device) if torch.is_tensor(each) else each for name, each in samples.items()})
    torch.testing.assert_close(found.aux_loss.cpu(), plain(**samples).aux_loss)


@pytest.mark.parametrize("family", ["mixtral", pytest.param("qwen3_next", marks=slow)])
def test_a_routers_loss_is_that_of_the_full_sequence(family):
    run_client(compare_router_losses, family)


def train_with_the_trainer(folder):
    from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig
    from transformers import Trainer, TrainingArguments

    rows, plain = batch_of("plain")["input_ids"][:2].repeat(2, 1), build("three heads")
    plain(input_ids=rows, labels=rows).loss.backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.SGD(plain.parameters(), lr=0.1).step()

    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    options = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_steps": 1}
    options["parallelism_config"] = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
    data = [{"input_ids": row, "labels": row, "position_ids": torch.arange(LENGTH)} for row in rows]
    model = build("three heads")
    with leaving_no_registration():
        Trainer(model, arguments(TrainingArguments, folder, auto_config(2), **options), train_dataset=data).train()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_accelerates_sp_size_need_not_divide_the_heads(tmp_path):
    run_client(train_with_the_trainer, tmp_path)
