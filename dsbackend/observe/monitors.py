"""Records of a run in TensorBoard, CSV files and Weights & Biases, written by rank 0."""

import tempfile
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dsbackend.config import Config
from dsbackend.config.monitors import FileMonitor, Monitors, Wandb
from dsbackend.errors import ConfigError, UsageError
from dsbackend.log import logger
from dsbackend.observe.csv_files import CsvFiles
from dsbackend.observe.output import global_rank


class Event(NamedTuple):
    tag: str
    value: float
    step: int


class _Writer(Protocol):
    def write_events(self, events: list[Event]) -> None: ...

    def close(self) -> None: ...


class MonitorMaster:
    """Passes events to every monitor that the config switches on. Ranks other than 0 drop them.

    Args:
        config: The loaded config, or the `monitor_config` of a `DeepSpeedConfig`.
        rank: This process's global rank. By default it is asked of torch.
    """

    def __init__(self, config: Config | Monitors, rank: int | None = None) -> None:
        self.enabled = (config.monitors if isinstance(config, Config) else config).enabled
        for package, section in (("tensorboard", config.tensorboard), ("wandb", config.wandb)):
            if section.enabled and find_spec(package) is None:
                raise ConfigError(
                    f"{package}.enabled is true, but that package is not installed. Run `pip install {package}`."
                )
        writes = (global_rank() if rank is None else rank) == 0
        self.csv_monitor = CsvWriter(config.csv_monitor) if writes and config.csv_monitor.enabled else None
        self.tb_monitor = TensorBoardWriter(config.tensorboard) if writes and config.tensorboard.enabled else None
        self.wandb_monitor = WandbWriter(config.wandb) if writes and config.wandb.enabled else None
        candidates = (self.csv_monitor, self.tb_monitor, self.wandb_monitor)
        self._writers: list[_Writer] = [writer for writer in candidates if writer is not None]
        self._failing: set[_Writer] = set()

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        """Record some values.

        Args:
            event_list: Triples of a tag, a value and a step. A value may be a tensor of one element.
        """
        if not self._writers:
            return
        events = [_as_event(event) for event in event_list]
        for writer in self._writers:
            try:
                writer.write_events(events)
            except OSError as error:
                # A full log disk is no reason to lose the training run.
                if writer not in self._failing:
                    logger.warning(f"A monitor cannot write, and loses its records until it can: {error}")
                self._failing.add(writer)
            else:
                self._failing.discard(writer)

    def close(self) -> None:
        """Close the monitors' files."""
        for writer in self._writers:
            writer.close()


class _OneMonitor(MonitorMaster):
    """One kind of monitor by itself, made from its section of the config. The section's keys are its attributes."""

    _key: str

    def __init__(self, section: FileMonitor | Wandb) -> None:
        super().__init__(Monitors.model_validate({self._key: section}))
        vars(self).update(section)


class CsvMonitor(_OneMonitor):
    _key = "csv_monitor"


class TensorBoardMonitor(_OneMonitor):
    _key = "tensorboard"

    @property
    def summary_writer(self) -> Any:
        """torch's writer, or None on a rank that does not write."""
        return self.tb_monitor and self.tb_monitor.summary_writer


class WandbMonitor(_OneMonitor):
    _key = "wandb"


class CsvWriter:
    def __init__(self, section: FileMonitor) -> None:
        self.log_dir = _make_folder("csv_monitor", section)
        self._files = CsvFiles(self.log_dir)

    def write_events(self, events: list[Event]) -> None:
        for event in events:
            self._files.append(event.tag, event.step, event.value)

    def close(self) -> None:
        pass


class TensorBoardWriter:
    def __init__(self, section: FileMonitor) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.summary_writer = SummaryWriter(str(_make_folder("tensorboard", section)))

    def write_events(self, events: list[Event]) -> None:
        for event in events:
            self.summary_writer.add_scalar(*event)
        self.summary_writer.flush()

    def close(self) -> None:
        self.summary_writer.close()


class WandbWriter:
    def __init__(self, section: Wandb) -> None:
        import wandb

        # Join a run that user code has started: a second init would end it in a notebook.
        if wandb.run is None:
            wandb.init(project=section.project, group=section.group, entity=section.team)

    def write_events(self, events: list[Event]) -> None:
        import wandb

        for event in events:
            wandb.log({event.tag: event.value}, step=event.step)

    def close(self) -> None:
        """Leave the run open, because user code may log to it too. wandb ends it at exit."""


def _as_event(event: Any) -> Event:
    try:
        tag, value, step = event
        number = value.item() if hasattr(value, "item") else value
        return Event(str(tag), number if isinstance(number, int) else float(number), int(step))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"write_events takes a list of (tag, number, step), but one item is {event!r}.") from error


def _make_folder(key: str, section: FileMonitor) -> Path:
    try:
        folder = Path(section.output_path, section.job_name).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{key}.output_path is {section.output_path!r} and job_name is {section.job_name!r}, but that folder "
            f"cannot be written: {error}. Choose another."
        ) from error
    return folder
