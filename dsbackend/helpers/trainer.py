"""`preemption_dir` and `--min_nodes` under the Hugging Face Trainer.

The Trainer has a step count, a place in its data and an accumulation of its own, which it reads before it makes an
engine. So it is the Trainer that saves, resumes and changes the accumulation, and the engine is told of neither.
"""

import json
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

_STATE = "trainer_state.json"


def train_resumably(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Trainer.train`."""
    _check_storage(trainer.args.output_dir, _config(trainer).get("dsbackend"))
    with without_preemption_dir(trainer) as folder, ExitStack() as stack:
        is_restart = full_world_size() and os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0"
        if (folder or is_restart) and (last := _last_checkpoint(trainer.args.output_dir)):
            args = (last, *args[1:])
            kwargs.pop("resume_from_checkpoint", None)
            if trainer.is_world_process_zero():
                logger.warning(f"Resuming from {last}.")
        if folder:
            stack.enter_context(_saving_when_warned(trainer, folder))
        if full_world := full_world_size():
            stack.enter_context(_keeping_the_batch(trainer, full_world))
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


@contextmanager
def without_preemption_dir(trainer: Any) -> Iterator[object]:
    """Take the key out of the config, and yield its value. Accelerate refuses an "auto" that it does not know."""
    section = _config(trainer).get("dsbackend")
    if not (isinstance(section, dict) and section.get("preemption_dir")):
        yield None
        return
    folder = section.pop("preemption_dir")
    try:
        yield folder
    finally:
        section["preemption_dir"] = folder


def _config(trainer: Any) -> dict[str, Any]:
    config: dict[str, Any] = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    return config


class _SaveWhenWarned(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        notice.listen()
        if notice.is_agreed:
            control.should_save = True
            # An evaluation would come before the save. The last step's is kept, because the job then runs to its end.
            control.should_evaluate &= control.should_training_stop

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if notice.is_agreed and not control.should_training_stop:
            # Rank 0 writes the Trainer's own files last, and a launcher stops all ranks when the first has exited.
            dist.barrier()
            exit_for_requeue(args.output_dir, state.global_step, logs=state.is_world_process_zero)


@contextmanager
def _saving_when_warned(trainer: Any, folder: object) -> Iterator[None]:
    output_dir = trainer.args.output_dir
    if folder != "auto" and os.path.abspath(str(folder)) != os.path.abspath(output_dir):
        raise ConfigError(f'{KEY} is "{folder}", but the Trainer saves in its output_dir, {output_dir}. Write "auto".')
    if trainer.args.save_only_model:
        raise ConfigError(f"{KEY} is set, but a job cannot resume from what save_only_model saves. Switch that off.")
    notice.listen()
    trainer.add_callback(_SaveWhenWarned)
    try:
        yield
    finally:
        trainer.remove_callback(_SaveWhenWarned)
        if not notice.is_agreed:  # Otherwise a second signal could end a rank that is about to exit with its status.
            notice.stop_listening()


@contextmanager
def _keeping_the_batch(trainer: Any, full_world: int) -> Iterator[None]:
    args, config = trainer.args, _config(trainer)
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
    states = Path(output_dir).glob(f"checkpoint-*/{_STATE}")
    by_step = {int(step): s.parent for s in states if (step := s.parent.name.partition("-")[2]).isdecimal()}
    # If none is whole, the load of the newest says what is left, and the job does not start over in silence.
    last = max(by_step, key=lambda step: (_is_whole(by_step[step]), step), default=None)
    return None if last is None else str(by_step[last])


def _is_whole(folder: Path) -> bool:
    """The Trainer writes its state last, and in place."""
    try:
        json.loads((folder / _STATE).read_bytes())
    except ValueError:
        return False
    return bool(latest.read(folder, LATEST))
