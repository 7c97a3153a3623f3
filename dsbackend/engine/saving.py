"""The engine's methods for getting state out and in. `checkpointing.py` does the work on files."""

from os import PathLike
from typing import Any

from torch import nn

from dsbackend.checkpoint.job.consolidation import full_state_dict
from dsbackend.checkpoint.job.rng import Generators
from dsbackend.checkpoint.job.schedule import SchedulerWatch
from dsbackend.distributed.mesh import Mesh
from dsbackend.zero.gathered import GatheredParameters


class Saving:
    """Every rank calls each of these."""

    module: nn.Module
    mesh: Mesh
    _more_counters: tuple[str, ...] = ()  # A subclass's attributes that a resume restores.
    _generators: Generators
    _scheduler_watch: SchedulerWatch | None = None

    def save_checkpoint(
        self,
        save_dir: str | PathLike[str],
        tag: str | None = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write everything that a resume needs to `save_dir/tag`."""
        return self._checkpointer().save(
            save_dir=save_dir,
            tag=tag,
            client_state=client_state,
            save_latest=save_latest,
            exclude_frozen_parameters=exclude_frozen_parameters,
        )

    def load_checkpoint(
        self,
        load_dir: str | PathLike[str],
        tag: str | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Resume from a checkpoint of any layout, ours or DeepSpeed's. Returns its path and the client's state."""
        return self._checkpointer().load(
            load_dir=load_dir,
            tag=tag,
            load_module_strict=load_module_strict,
            load_optimizer_states=load_optimizer_states,
            load_lr_scheduler_states=load_lr_scheduler_states,
            load_module_only=load_module_only,
            custom_load_fn=custom_load_fn,
        )

    def restore_rng_state(self) -> None:
        """Give the host's generators their loaded states now, and not at the first training forward."""
        self._generators.restore()

    def save_16bit_model(
        self,
        save_dir: str | PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the model's whole weights, in its own dtype, as one file."""
        return self._checkpointer().save_16bit_model(
            save_dir=save_dir, save_filename=save_filename, exclude_frozen_parameters=exclude_frozen_parameters
        )

    save_fp16_model = save_16bit_model

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, param in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not param.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        """Load whole weights from `checkpoint["module"]`."""
        with GatheredParameters(self.module.parameters(), modifier_rank=0):
            self.module.load_state_dict(checkpoint["module"], strict=strict)

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """The whole state dict on rank 0's host, gathered a bucket at a time; None on the other ranks."""
        return full_state_dict(self.module, self.mesh, exclude_frozen_parameters)

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def _before_training(self) -> None:
        """Finish what a load leaves until the program has had its turn."""
        self._generators.before_training()
        if watch := self._scheduler_watch:
            self._scheduler_watch = None
            watch.before_training()

    def _checkpointer(self) -> Any:
        if "_open_checkpointer" not in vars(self):
            from dsbackend.checkpoint.job.checkpointer import Checkpointer

            vars(self)["_open_checkpointer"] = Checkpointer(self)
        return vars(self)["_open_checkpointer"]

    def _close_checkpointer(self) -> None:
        if checkpointer := vars(self).pop("_open_checkpointer", None):
            checkpointer.close()
