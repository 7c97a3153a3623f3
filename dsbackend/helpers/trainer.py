"""`preemption_dir` and `--min_nodes` under the Hugging Face Trainer.

The Trainer has a step count, a place in its data and an accumulation of its own, which it reads before it makes an
engine. So it is the Trainer that saves, resumes and changes the accumulation, and the engine is told of neither.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from dsbackend.checkpoint.format import latest
from dsbackend.checkpoint.format.folder import LATEST
from dsbackend.checkpoint.format.paths import as_path, is_remote
from dsbackend.engine.elastic_batch import accumulation_for
from dsbackend.engine.preemption import KEY, exit_for_requeue
from dsbackend.environment import FULL_WORLD_VARIABLE, full_world_size
from dsbackend.errors import ConfigError
from dsbackend.log import logger
from dsbackend.preemption import notice


def train_resumably(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Trainer.train`."""
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    section = config.get("dsbackend")
    _check_storage(trainer.args.output_dir, section)
    has_folder = isinstance(section, dict) and section.get("preemption_dir")
    is_restart = full_world_size() and os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0"
    if (has_folder or is_restart) and (last := _last_checkpoint(trainer.args.output_dir)):
        args, kwargs = (last, *args[1:]), {name: kwargs[name] for name in kwargs if name != "resume_from_checkpoint"}
        if trainer.is_world_process_zero():
            logger.warning(f"Resuming from {last}.")
    with ExitStack() as stack:
        if has_folder:
            stack.enter_context(_saving_when_warned(trainer, section))
        if full_world := full_world_size():
            stack.enter_context(_keeping_the_batch(trainer, config, full_world))
        return train(trainer, *args, **kwargs)


def _check_storage(output_dir: str, section: object) -> None:
    if is_remote(as_path(output_dir, "output_dir")):
        raise ConfigError(
            f"output_dir is {output_dir}, but the Trainer writes its own state only to local paths, so no checkpoint "
            "there could resume. Mount the storage, and name a folder on the mount."
        )
    if isinstance(section, dict) and section.get("keep_checkpoints"):
        raise ConfigError(
            "dsbackend.keep_checkpoints counts the tags of one directory, but the Trainer gives each save its own. "
            "Set save_total_limit in its place."
        )


class _SaveWhenWarned(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if notice.is_agreed:
            control.should_save = True
            control.should_evaluate = False  # It would come before the save.

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if notice.is_agreed and not control.should_training_stop:
            # Rank 0 writes the Trainer's own files last, and a launcher stops all ranks when the first has exited.
            dist.barrier()
            exit_for_requeue(args.output_dir, state.global_step, logs=state.is_world_process_zero)


@contextmanager
def _saving_when_warned(trainer: Any, section: dict[str, Any]) -> Iterator[None]:
    folder, output_dir = section["preemption_dir"], trainer.args.output_dir
    if folder != "auto" and os.path.abspath(str(folder)) != os.path.abspath(output_dir):
        raise ConfigError(f'{KEY} is "{folder}", but the Trainer saves in its output_dir, {output_dir}. Write "auto".')
    if trainer.args.save_only_model:
        raise ConfigError(f"{KEY} is set, but a job cannot resume from what save_only_model saves. Switch that off.")
    notice.listen()
    trainer.add_callback(_SaveWhenWarned)
    del section["preemption_dir"]
    try:
        yield
    finally:
        section["preemption_dir"] = folder
        trainer.remove_callback(_SaveWhenWarned)
        if not notice.is_agreed:  # Otherwise a second signal could end a rank that is about to exit with its status.
            notice.stop_listening()


@contextmanager
def _keeping_the_batch(trainer: Any, config: dict[str, Any], full_world: int) -> Iterator[None]:
    args = trainer.args
    given, micro, world = args.gradient_accumulation_steps, args.per_device_train_batch_size, args.world_size
    steps = accumulation_for(given * micro * full_world, micro, world)
    sizes: dict[str, Any] = {
        key: config[key] for key in ("gradient_accumulation_steps", "train_batch_size") if key in config
    }
    args.gradient_accumulation_steps = config["gradient_accumulation_steps"] = steps
    if sizes.get("train_batch_size") == given * micro * full_world:
        # It was written for all hosts, and the Trainer has held it against the ranks that there are.
        checked = args.hf_deepspeed_config
        checked.mismatches = [line for line in checked.mismatches if "ds train_batch_size=" not in line]
    elif isinstance(sizes.get("train_batch_size"), int):  # The Trainer has worked it out for those ranks.
        config["train_batch_size"] = sizes["train_batch_size"] * steps // given
    del os.environ[FULL_WORLD_VARIABLE]
    try:
        yield
    finally:
        os.environ[FULL_WORLD_VARIABLE] = str(full_world)
        args.gradient_accumulation_steps = given
        config.update(sizes)


def _last_checkpoint(output_dir: str) -> str | None:
    """The Trainer's own search takes the newest folder, even if the job was killed while it wrote that one."""
    states = Path(output_dir).glob("checkpoint-*/trainer_state.json")
    by_step = {int(step): s.parent for s in states if (step := s.parent.name.partition("-")[2]).isdecimal()}
    # If none is whole, the load of the newest says what is left, and the job does not start over in silence.
    last = max(by_step, key=lambda step: (bool(latest.read(by_step[step], LATEST)), step), default=None)
    return None if last is None else str(by_step[last])
