"""The engine's methods that save, load and hand out its state."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from dsbackend.checkpoint.format.contents import COUNTERS
from dsbackend.checkpoint.format.paths import PathLike
from dsbackend.checkpoint.job import loading, saving, weights_file
from dsbackend.checkpoint.job.consolidation import full_state_dict
from dsbackend.checkpoint.job.context import CheckpointContext
from dsbackend.checkpoint.job.restore import LoadOptions
from dsbackend.checkpoint.job.state import TrainState
from dsbackend.engine.accessors import Accessors
from dsbackend.engine.data import DeepSpeedDataLoader
from dsbackend.engine.full_parameters import full_parameters
from dsbackend.engine.preemption import Preemption
from dsbackend.engine.resuming_loader import ResumingLoader
from dsbackend.environment import full_world_size
from dsbackend.errors import UsageError
from dsbackend.optim.layout_hooks import LateTies
from dsbackend.zero.gathered import GatheredParameters


class StateMethods(Accessors):
    """Each passes the engine's parts to `checkpoint/`, or gathers the full weights."""

    global_steps: int
    global_samples: int
    lr_scheduler: Any
    _checkpoints: CheckpointContext
    _ties: LateTies | None
    _preemption: Preemption | None = None
    _resuming_loader: ResumingLoader | None = None
    _more_counters: tuple[str, ...] = ()  # A subclass's attributes that a resume restores.

    def save_checkpoint(
        self,
        save_dir: PathLike,
        tag: str | None = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write everything that a resume needs. Every rank calls it.

        Args:
            save_dir: The directory that holds the checkpoints.
            tag: The name of this checkpoint's folder in it. None gives `global_step` and the count of steps.
            client_state: Your own data, which `load_checkpoint` returns.
            save_latest: Whether to point the file `latest` at this tag.
            exclude_frozen_parameters: Whether to leave out the parameters that require no gradient.

        Returns:
            True. A save that fails raises on all ranks.
        """
        options = saving.SaveOptions(
            client_state=client_state,
            client_state_per_rank=self.zero_optimization_stage() == 3,  # DeepSpeed has a model file per rank there.
            save_latest=save_latest,
            exclude_frozen=exclude_frozen_parameters,
        )
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        saving.save(self._train_state(), save_dir, tag, options)
        return True

    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: str | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Resume from a checkpoint of any layout, ours or DeepSpeed's. Every rank calls it.

        Args:
            load_dir: The directory that was given to `save_checkpoint`.
            tag: The checkpoint's folder in it. None takes the one that the file `latest` names.
            load_module_strict: Whether the model and the checkpoint must have the same tensors.
            load_optimizer_states: Whether to load the optimizer's state and the random number generators.
            load_lr_scheduler_states: Whether to load the scheduler's state.
            load_module_only: Whether to load nothing but the model's state dict.
            custom_load_fn: Called as `custom_load_fn(src=state_dict, dst=module)` to load the model's state dict.

        Returns:
            The checkpoint's path and the client's state, or two Nones if there is neither a tag nor `latest`.
        """
        options = LoadOptions(
            strict=load_module_strict and not custom_load_fn,
            counters=not load_module_only,
            masters=not load_module_only or self.zero_optimization_stage() == 3,  # There DeepSpeed has only masters.
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            custom_load_fn=custom_load_fn,
        )
        state = self._train_state()
        loaded = loading.load(state, load_dir, None if tag is None else str(tag), options)
        for name, count in state.counters.items():
            setattr(self, name, count)
        if loaded[0] is None:
            return loaded
        if self._preemption and self._preemption.outranks(load_dir, is_whole=options.optimizer):
            return self.load_checkpoint(self._preemption.folder)
        if self._resuming_loader is not None and options.counters:
            in_window = self._accumulation.position * self._micro_batch_size * self.mesh["dp"].size
            self._resuming_loader.seek(self.global_samples + in_window)
        return loaded

    def preemption_client_state(self) -> dict[str, Any]:
        """Return the `client_state` of the save after a signal. Assign a function of your own to add to it."""
        return {}

    def restore_rng_state(self) -> None:
        """Give the host's generators their loaded states now, if the load has put that off until training."""
        self._checkpoints.rng.restore()

    def save_16bit_model(
        self, save_dir: PathLike, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        """Write the model's full state dict, in its own dtype, as one file. Every rank calls it.

        Args:
            save_dir: The folder to write into.
            save_filename: The file's name. One that ends in .safetensors gets that format.
            exclude_frozen_parameters: Whether to leave out the parameters that require no gradient.

        Returns:
            True. A save that fails raises on all ranks.
        """
        weights_file.save_weights(self._train_state(), save_dir, save_filename, exclude_frozen_parameters)
        return True

    save_fp16_model = save_16bit_model

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The module's own `state_dict`, with nothing gathered from other ranks.

        Args:
            destination: As for `torch.nn.Module.state_dict`.
            prefix: Likewise.
            keep_vars: Likewise.
            exclude_frozen_parameters: Whether to leave out the parameters that require no gradient.

        Returns:
            The state dict.
        """
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, param in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not param.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        """Load full weights into the module. Every rank calls it.

        Args:
            checkpoint: A dict that has the state dict under "module".
            strict: Whether the module and the state dict must have the same keys.
        """
        with GatheredParameters(self.module.parameters(), modifier_rank=0):
            self.module.load_state_dict(checkpoint["module"], strict=strict)

    def full_parameters(
        self, *, merge_lora: bool = False, prefetch_numel: int | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Go through the full weights of the whole model, in any layout. Every rank iterates, and gets all of them.

        Args:
            merge_lora: Whether to give the names and values that PEFT's `merge_and_unload` would leave. The model
                itself does not change.
            prefetch_numel: How many elements may be gathered ahead. None takes `stage3_prefetch_bucket_size`.

        Yields:
            Each parameter's name, and a copy of it on this rank's device. A tied parameter comes once.
        """
        self.runtime.check_open()
        if prefetch_numel is None:
            prefetch_numel = self._policy.prefetch_numel
        if prefetch_numel < 0:
            raise UsageError(f"prefetch_numel is {prefetch_numel}. Give a count of elements, or 0 for no prefetch.")
        steps = self.global_steps
        for item in full_parameters(self.module, self.mesh, merge_lora, prefetch_numel):
            if self.global_steps != steps:
                raise UsageError("The weights were updated during full_parameters(). Finish the loop before step().")
            yield item

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """The full state dict on rank 0's host, and None on the other ranks. Accelerate and the Trainer call it."""
        return full_state_dict(self.module, self.mesh, exclude_frozen_parameters)

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def _own_loader(self, dataset: Any, sampler: Any = None) -> DeepSpeedDataLoader:
        """The loader of `initialize`'s training data. Scripts for other jobs skip their used batches themselves."""
        loader = self.deepspeed_io(dataset, data_sampler=sampler)
        if self.settings.dsbackend.preemption_dir or full_world_size():
            self._resuming_loader = loader = ResumingLoader(loader, self.train_batch_size())
        return loader

    def _resume_if_preempted(self) -> None:
        # Clients give a frozen reference model the same config.
        if (folder := self.settings.dsbackend.preemption_dir) and self.sharded_optimizer:
            self._preemption = Preemption(self, folder)
            self._preemption.resume()

    def _after_step(self, has_updated: bool) -> None:
        if self._resuming_loader is not None:
            self._resuming_loader.rewind()
        if self._preemption and has_updated:
            self._preemption.after_update()

    def _follow_ties(self) -> None:
        if self._ties and not self.runtime.is_closed:
            self._ties.follow()

    def _train_state(self) -> TrainState:
        self._follow_ties()
        return TrainState(
            config=self.settings,
            module=self.module,
            runtime=self.runtime,
            optimizer=self.sharded_optimizer,
            scheduler=self.lr_scheduler,
            accumulation=self._accumulation,
            train_batch_size=self.train_batch_size(),
            counters={name: getattr(self, name) for name in (*COUNTERS, *self._more_counters)},
            context=self._checkpoints,
        )
