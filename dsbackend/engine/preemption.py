"""`dsbackend.preemption_dir`: saving and exiting when a scheduler warns the job, and resuming when it starts again."""

import atexit
import os
import sys
from typing import NoReturn, Protocol

from torch import nn

from dsbackend.checkpoint import background
from dsbackend.checkpoint.sources import PathLike
from dsbackend.config import Config
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.engine.clients import is_lightning_module
from dsbackend.errors import ConfigError
from dsbackend.log import logger
from dsbackend.preemption import REQUEUE_STATUS, ignore_preemption, notice
from dsbackend.zero.runtime import Runtime

KEY = "dsbackend.preemption_dir"


class _Engine(Protocol):
    module: nn.Module
    settings: Config
    mesh: Mesh
    runtime: Runtime
    global_steps: int

    def preemption_client_state(self) -> dict[str, object]: ...

    def save_checkpoint(self, save_dir: PathLike, *, client_state: dict[str, object]) -> bool: ...

    def load_checkpoint(self, load_dir: PathLike) -> tuple[str | None, object]: ...


def check_preemption_dir(config: Config, model: nn.Module) -> None:
    folder = config.dsbackend.preemption_dir
    if folder and is_lightning_module(model):
        advice = "An engine's checkpoint lacks the state of Lightning's loops. Let its SLURMEnvironment requeue."
        raise config.error(KEY, folder, advice)


class Preemption:
    """One engine's part. Every rank makes the same calls."""

    def __init__(self, engine: _Engine, folder: str) -> None:
        self._engine = engine
        self.folder = folder
        self._resumed_step: int | None = None
        self._has_updated = False
        self._has_put_off = False
        if folder == "auto":  # An engine without an optimizer, such as a trainer's reference model, never gets here.
            raise engine.settings.error(KEY, folder, "Only the Hugging Face Trainer fills that in. Name a folder.")
        if any(other._is_own(folder) for other in _preemptions):
            raise engine.settings.error(KEY, folder, "Another engine saves there. Give each a folder of its own.")
        with control.fail_together(engine.mesh.world, f"catch signals for {KEY}", ConfigError):
            notice.listen()
        _preemptions.append(self)
        engine.runtime.call_on_close(self._close)

    def resume(self) -> None:
        path, _ = self._engine.load_checkpoint(self.folder)
        if path is not None:
            self._resumed_step = self._engine.global_steps
            self._say(f"Resumed from {path}: engine.global_steps is {self._resumed_step}.")

    def outranks(self, load_dir: PathLike, is_whole: bool) -> bool:
        """Whether what the script has just loaded would undo the resume.

        A requeued script makes the loads of its first run again, such as of pretrained weights or of its own last save.
        """
        if self._resumed_step is None or self._has_updated or self._is_own(load_dir):
            return False
        if is_whole and self._engine.global_steps >= self._resumed_step:
            return False
        self._say(f"The job goes on from step {self._resumed_step} in {self.folder}, and not from {load_dir}.")
        return True

    def after_update(self) -> None:
        notice.listen()
        if not self._has_updated:
            self._has_updated = True
            _preemptions.remove(self)
            _preemptions.append(self)
        if not notice.is_agreed:
            return
        # Engines that take turns, as in a GAN, are saved when the last has had its turn, unless that is long in coming.
        if self is not [each for each in _preemptions if each._has_updated][-1] and not self._has_put_off:
            self._has_put_off = True
            return
        for each in _preemptions:
            each._engine.save_checkpoint(each.folder, client_state=each._engine.preemption_client_state())
        exit_for_requeue(self.folder, self._engine.global_steps, logs=self._engine.mesh.world.rank == 0)

    def _is_own(self, folder: PathLike) -> bool:
        return os.path.abspath(folder) == os.path.abspath(self.folder)

    def _say(self, message: str) -> None:
        if self._engine.mesh.world.rank == 0:
            logger.warning(message)

    def _close(self) -> None:
        _preemptions.remove(self)
        if not _preemptions:
            notice.stop_listening()


_preemptions: list[Preemption] = []  # Those of open engines, in the order of their first updates.


def exit_for_requeue(folder: str, step: int, logs: bool) -> NoReturn:
    background.wait()
    # Python drops its handlers as it ends, and a second signal would then change the exit status.
    atexit.register(ignore_preemption)
    if logs:
        logger.warning(f"After a signal, step {step} is saved in {folder}. Exiting with status {REQUEUE_STATUS}.")
    sys.exit(REQUEUE_STATUS)
