"""What the tests of frameworks share. Importing it redirects `deepspeed`, so a test file imports it first.

The oracle is the same job with no DeepSpeed config, which is torch's DDP. Frameworks patch other libraries and keep
global state, so each job gets new ranks.
"""

import json
import multiprocessing
import os
from pathlib import Path

import torch
from safetensors.torch import load_file

from dsbackend import checkpoint
from tests.support.integration_ranks import use_redirect_offline
from tests.support.ranks import Ranks

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", WANDB_MODE="disabled")
use_redirect_offline()

# With a large eps Adam is sensitive to the scale of the gradients, so a wrong average shows.
TRAINING = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "save_steps": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "logging_steps": 1,
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "ddp_backend": "gloo",
}


def preload(module_name):
    """Have the fork server import a test file, so that no rank pays for importing its framework."""
    multiprocessing.set_forkserver_preload(["tests.support.preload", module_name])


def run_job(folder, work, *args, **kwargs):
    """Run on two new ranks, with `folder` as their working directory. Returns the folder."""
    folder.mkdir()
    with Ranks(2) as ranks:
        ranks.run(os.chdir, folder)
        ranks.run(work, *args, **kwargs)
    return folder


def text(index):
    return " ".join(str(number * number % 997) for number in range(index * 5 + 100, index * 5 + 105))


def write_rows(path, make_row):
    path.write_text("".join(json.dumps(make_row(index)) + "\n" for index in range(32)))
    return str(path)


def save_model(folder, kind="llama", auto_class="AutoModelForCausalLM"):
    """A tiny model with random weights, and a tokenizer of single bytes."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    inputs = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=inputs, **special)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m['role'] }}:{{ m['content'] }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(folder)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=2, initializer_range=0.1, **sizes, **ids)
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    return str(folder)


def write_config(folder, stage):
    """With nothing kept gathered, so that a missed gather shows."""
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    path = folder / f"zero{stage}.json"
    path.write_text(json.dumps(dict.fromkeys(keys, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": zero}))
    return str(path)


def saved_weights(folder):
    """Of a model or an adapter, and of its value head."""
    weights = {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}
    assert weights
    return weights


def assert_same_weights(folder, expected_folder):
    """In fp32 only the order of sums differs. Training moves each weight by about 1e-2."""
    torch.testing.assert_close(saved_weights(folder), saved_weights(expected_folder), rtol=1e-3, atol=5e-5)


def assert_merge_gives(saved_by_client, source, out):
    """The merged folder has the weights that the client has saved itself, and its tokenizer if it has saved one."""
    from transformers import AutoTokenizer

    assert (source / "latest").exists()  # Or the job has not used the engine.
    checkpoint.merge(source, out)
    expected = saved_weights(saved_by_client)
    merged = {name: value.to(expected[name].dtype) for name, value in saved_weights(out).items()}
    torch.testing.assert_close(merged, expected, rtol=0, atol=0)
    if (saved_by_client / "tokenizer_config.json").exists():
        assert AutoTokenizer.from_pretrained(out)(text(0)) == AutoTokenizer.from_pretrained(saved_by_client)(text(0))


def assert_loads(folder, auto_class="AutoModelForCausalLM"):
    import peft
    import transformers

    if (folder / "adapter_config.json").exists():
        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
        loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    else:
        loaded = getattr(transformers, auto_class).from_pretrained(folder).state_dict()
    saved = saved_weights(folder)
    torch.testing.assert_close(loaded, {name: saved[name] for name in loaded}, rtol=0, atol=0, check_dtype=False)
