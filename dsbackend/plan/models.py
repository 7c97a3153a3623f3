"""A model without weights: from a Hugging Face config, or a typical decoder with a given number of parameters."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dsbackend.errors import ConfigError
from dsbackend.patching.blocks import repeated_blocks
from dsbackend.patching.peft import adapters_of
from dsbackend.patching.transformers import experts_per_token, is_pretrained_model, layer_configs, size_in

_COUNT = re.compile(r"([-+]?\d[\d,_]*\.?\d*(?:e[-+]?\d{1,2})?)\s*([kmbgt]?)", re.IGNORECASE)
_GROUPED = re.compile(r"\d{1,3}(,\d{3})+")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_MIN_COUNT = 10**6
_MAX_COUNT = 10**14
_MAX_LAYERS = 2000
_USUAL_SEQUENCE = 4096


@dataclass(frozen=True)
class Model:
    module: nn.Module
    description: str
    hidden_size: int
    head: nn.Module | None = None  # The layer that gives the logits of a vocabulary.
    experts_per_token: int = 1
    config: Any = None  # Of transformers, for the text model.
    is_made_up: bool = False  # Whether it only stands for a count.
    has_parallel_layers: bool = False  # Whether it stands for a model that is built from `dsbackend.parallel`.
    packed: frozenset[nn.Parameter] = frozenset()  # The weights that the job will load in 4 bits.

    @classmethod
    def of(cls, module: nn.Module) -> "Model":
        pretrained: Any = next(filter(is_pretrained_model, module.modules()), None)
        if pretrained is None:
            return cls(module, type(module).__name__, hidden_size=0)
        text = pretrained.config.get_text_config()
        per_token = experts_per_token(text) or 1
        hidden_size = size_in(layer_configs(text)[0], "hidden_size")
        return cls(module, type(pretrained).__name__, hidden_size, pretrained.get_output_embeddings(), per_token, text)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return repeated_blocks(self.module)

    @property
    def has_adapters(self) -> bool:
        return any(adapters_of(module).lora_a for module in self.module.modules())

    @property
    def vocabulary(self) -> int:
        return getattr(self.head, "out_features", 0)

    @property
    def usual_sequence(self) -> int:
        """The length that is assumed where none is given."""
        return min(getattr(self.config, "max_position_embeddings", None) or _USUAL_SEQUENCE, _USUAL_SEQUENCE)

    def check_sequence(self, sequence: int | None) -> None:
        """Refuse a length that the model could not run, and None where the usual length would be a wild guess."""
        name = getattr(self.module, "main_input_name", "input_ids")
        if sequence is None and name != "input_ids":
            raise ConfigError(
                f"{self.description} reads {name}, so its config gives no length. Give --sequence: the positions that "
                "a sample has in its layers, such as an image's patches."
            )
        limit = getattr(self.config, "max_position_embeddings", None)
        if sequence and limit and sequence > limit:
            tables = (each for each in self.module.modules() if isinstance(each, nn.Embedding))
            # Some families keep two more rows, for padding. Rotary positions have no table, and can be stretched.
            if any(0 <= each.num_embeddings - limit <= 2 and each.num_embeddings != self.vocabulary for each in tables):
                raise ConfigError(
                    f"--sequence is {sequence:,}, but {self.description} has learned only {limit:,} positions. "
                    "Give a shorter one."
                )


def load_model(name: str) -> Model:
    """`name` is a folder, a config.json, a name on the Hugging Face hub, or a count such as 7B."""
    name = name.strip()
    match = _COUNT.fullmatch(name)
    if match is None or Path(name).exists():
        return _from_transformers(name)
    digits, suffix = match.groups()
    if "," in digits and not _GROUPED.fullmatch(digits):
        raise ConfigError(f"The parameter count {name!r} has a decimal comma. Write it with a point, as in 1.3B.")
    count = float(digits.replace(",", "").replace("_", "")) * _MULTIPLES[suffix.lower()]
    if not _MIN_COUNT <= count <= _MAX_COUNT:
        raise ConfigError(f"The parameter count is {name!r}. It should be from 1M to 100T, written as 350M, 7B or 7e9.")
    return typical_decoder(int(count))


def typical_decoder(count: int) -> Model:
    """Llama's proportions: a layer has 12 x hidden squared weights, and there are hidden / 128 layers."""
    hidden = max(round((count * 128 / 12) ** (1 / 3) / 128), 1) * 128
    vocabulary = min(32_000, count // (8 * hidden))
    layers = hidden // 128
    inner = round(((count - 2 * vocabulary * hidden) / layers - 4 * hidden**2) / (3 * hidden))

    def layer() -> nn.Module:
        block = nn.Module()
        for index, size in enumerate([(hidden, hidden)] * 4 + [(hidden, inner)] * 2 + [(inner, hidden)]):
            block.add_module(f"linear{index}", nn.Linear(*size, bias=False))
        return block

    with torch.device("meta"):
        model = nn.Module()
        model.embedding = nn.Embedding(vocabulary, hidden)
        model.layers = nn.ModuleList(layer() for _ in range(layers))
        model.head = nn.Linear(hidden, vocabulary, bias=False)
    return Model(model, f"a typical decoder of {layers} layers, {hidden} wide", hidden, model.head, is_made_up=True)


def _from_transformers(name: str) -> Model:
    try:
        import transformers
    except ImportError:
        raise ConfigError(
            f"{name!r} is not a parameter count such as 7B, and reading a model needs `pip install transformers`."
        ) from None
    try:
        config = transformers.AutoConfig.from_pretrained(str(Path(name).expanduser()), trust_remote_code=False)
        text = config.get_text_config()
        if (layers := getattr(text, "num_hidden_layers", 0)) > _MAX_LAYERS:
            raise ValueError(f"It has {layers:,} layers, and the limit is {_MAX_LAYERS:,}.")
        with torch.device("meta"):
            if kind := getattr(transformers, (config.architectures or [""])[0], None):
                module = kind(config)
            elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                module = transformers.AutoModelForCausalLM.from_config(config)
            else:
                module = transformers.AutoModel.from_config(config)
    except Exception as error:  # transformers and the hub raise many kinds.
        raise ConfigError(
            f"Cannot read the model {name!r}. Give a folder with a config.json, a name on the Hugging Face hub, or a "
            f"parameter count such as 7B.\n{type(error).__name__}: {error}"
        ) from error
    return Model.of(module)
