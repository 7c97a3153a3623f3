"""The names of the files in a tag folder of DeepSpeed's, and the layout that they imply."""

import re
from functools import cached_property
from pathlib import Path

from dsbackend.checkpoint.deepspeed_format.archive import Archive
from dsbackend.errors import CheckpointError

_SHARD = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")


def model_name(model_rank: int, data_rank: int | None = None) -> str:
    """`data_rank` is for stage 3, where every rank has a model file."""
    prefix = "" if data_rank is None else f"zero_pp_rank_{data_rank}_"
    return f"{prefix}mp_rank_{model_rank:02d}_model_states.pt"


def shard_name(model_rank: int, data_rank: int, is_bf16: bool) -> str:
    return f"{'bf16_' if is_bf16 else ''}zero_pp_rank_{data_rank}_mp_rank_{model_rank:02d}_optim_states.pt"


class TagFolder:
    """Opens each file once. Model ranks count pipeline stages, and within each the tensor-parallel ranks."""

    def __init__(self, path: Path, trust: bool) -> None:
        self.path = path
        self._trust = trust
        self._open: dict[str, Archive] = {}
        self.is_stage3 = any(path.glob("zero_pp_rank_*_model_states.pt"))
        self.first = self.model(0)
        self.data_degree: int = self.first.get("dp_world_size") or 1
        self.model_degree: int = self.first.get("mp_world_size") or 1
        self.is_pipeline = self.first["module"] is None
        self.is_zero = self.first.get("param_shapes") is not None

    def open(self, name: str) -> Archive:
        if name not in self._open:
            self._open[name] = Archive(self.path / name, self._trust)
            self._open[name].check_small_storages()
        return self._open[name]

    def model(self, model_rank: int, data_rank: int = 0) -> Archive:
        return self.open(model_name(model_rank, data_rank if self.is_stage3 else None))

    def models(self, model_rank: int) -> list[Archive]:
        models = [self.model(model_rank, rank) for rank in range(self.data_degree if self.is_stage3 else 1)]
        for model in models:
            if model.get("global_steps") != self.first.get("global_steps"):
                raise CheckpointError(
                    f"{model.path} is from another step than {self.first.path}, so from another save."
                )
        return models

    def shards(self, model_rank: int) -> list[Archive]:
        is_bf16 = any(key[0] for key in self._shard_names)
        return [
            self.open(self._shard_names.get((is_bf16, rank, model_rank)) or shard_name(model_rank, rank, is_bf16))
            for rank in range(self.data_degree)
        ]

    def numbered(self, pattern: str) -> list[tuple[tuple[int, ...], str]]:
        """The files whose names match, in the order of the numbers that the pattern's groups capture."""
        matches = (re.fullmatch(pattern, entry.name) for entry in self.path.iterdir())
        return sorted((tuple(int(number or 0) for number in match.groups()), match[0]) for match in matches if match)

    @cached_property
    def tensor_degree(self) -> int:
        if recorded := self.first.get("checkpoint_parallel_dimensions"):
            return recorded["tp_degree"]
        if self.is_pipeline:
            return 1 + max((rank for (rank,), _ in self.numbered(r"layer_\d+-model_(\d+)-model_states\.pt")), default=0)
        return self.model_degree

    @cached_property
    def _shard_names(self) -> dict[tuple[bool, int, int], str]:
        matches = (_SHARD.fullmatch(entry.name) for entry in self.path.iterdir())
        return {(bool(match[1]), int(match[2]), int(match[3])): match[0] for match in matches if match}
