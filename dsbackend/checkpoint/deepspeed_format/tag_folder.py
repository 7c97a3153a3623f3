"""The names of the files in a tag folder of DeepSpeed's, and the layout that they imply."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from dsbackend.checkpoint.deepspeed_format.archive import Archive
from dsbackend.checkpoint.deepspeed_format.zero import STATE
from dsbackend.checkpoint.format import values
from dsbackend.errors import CheckpointError

_SHARD = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")


def model_name(model_rank: int, data_rank: int | None = None) -> str:
    """`data_rank` is for stage 3, where every rank has a model file."""
    prefix = "" if data_rank is None else f"zero_pp_rank_{data_rank}_"
    return f"{prefix}mp_rank_{model_rank:02d}_model_states.pt"


def shard_name(model_rank: int, data_rank: int, is_bf16: bool) -> str:
    return f"{'bf16_' if is_bf16 else ''}zero_pp_rank_{data_rank}_mp_rank_{model_rank:02d}_optim_states.pt"


def stage_of(optimizer: dict[str, Any]) -> int:
    stage = optimizer.get("zero_stage", 1)  # The bf16 optimizer does not say its stage.
    return int(stage.args[0] if hasattr(stage, "args") else stage)


def _have_same_config(first: Archive, second: Archive) -> bool:
    configs = [values.plain({"config": archive.get("ds_config")}).get("config") for archive in (first, second)]
    return not all(configs) or configs[0] == configs[1]


class TagFolder:
    """Opens each file once. Model ranks count pipeline stages, and within each the tensor-parallel ranks."""

    def __init__(self, path: Path, trust: bool) -> None:
        self.path = path
        self._trust = trust
        self._open: dict[str, Archive] = {}
        self.is_stage3, self._is_bf16 = self._choose_save()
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
        is_bf16 = self._is_bf16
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

    def _choose_save(self) -> tuple[bool, bool]:
        """Whether to read stage 3's model files, and whether the shards with the bf16 prefix.

        DeepSpeed does not clear a tag, so a rerun at another stage or precision leaves files of two saves. Their times
        do not survive a copy, so the model file and the shards are paired by what they hold.
        """
        has_stage3 = any(self.path.glob("zero_pp_rank_*_model_states.pt"))
        kinds = [False, True] if has_stage3 and (self.path / model_name(0)).exists() else [has_stage3]
        precisions = sorted({is_bf16 for is_bf16, _, _ in self._shard_names}) or [False]
        if len(kinds) == len(precisions) == 1:
            return kinds[0], precisions[0]
        saves = []
        for is_stage3 in kinds:
            model = self.open(model_name(0, 0 if is_stage3 else None))
            if model.get("param_shapes") is None:  # It has no shards.
                saves.append((is_stage3, False))
                continue
            for is_bf16 in precisions:
                if name := self._shard_names.get((is_bf16, 0, 0)):
                    shard = self.open(name)
                    if (stage_of(shard[STATE]) == 3) == is_stage3 and _have_same_config(model, shard):
                        saves.append((is_stage3, is_bf16))
        if len(saves) != 1:
            names = [model_name(0, 0 if is_stage3 else None) for is_stage3 in kinds]
            names += [name for (_, *ranks), name in sorted(self._shard_names.items()) if not any(ranks)]
            raise CheckpointError(
                f"{self.path} holds files of two saves, at different stages or precisions: {', '.join(names)}. "
                "Move those of the older save away."
            )
        return saves[0]

    @cached_property
    def _shard_names(self) -> dict[tuple[bool, int, int], str]:
        matches = (_SHARD.fullmatch(entry.name) for entry in self.path.iterdir())
        return {(bool(match[1]), int(match[2]), int(match[3])): match[0] for match in matches if match}
