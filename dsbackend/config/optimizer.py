"""The `optimizer` and `scheduler` sections. `dsbackend.optim.factory` knows the valid names and arguments."""

from typing import Any

from dsbackend.config.section import Section, honoured, tuning


class Optimizer(Section):
    type: str = honoured("", "Adam, AdamW, Lamb, Lion, Adagrad, Muon, or a class of `torch.optim`.")
    params: dict[str, Any] = honoured({}, "The optimizer's arguments.", free_form=True)
    legacy_fusion: bool = tuning(False, "There is one way to run an optimizer.")


class Scheduler(Section):
    type: str = honoured(
        "", "WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest, or a class of `torch.optim.lr_scheduler`."
    )
    params: dict[str, Any] = honoured({}, "The scheduler's arguments.", free_form=True)
