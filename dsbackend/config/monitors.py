"""The sections that record a run's loss, learning rate and loss scale: `tensorboard`, `csv_monitor` and `wandb`."""

from pydantic import BaseModel

from dsbackend.config.section import Section, honoured
from dsbackend.config.values import PathText


class FileMonitor(Section):
    strict = True

    enabled: bool = honoured(False, "Write the records from rank 0.")
    output_path: PathText = honoured("", "The folder to write under.")
    job_name: str = honoured("DeepSpeedJobName", "The run's own folder inside `output_path`.")


class Wandb(Section):
    strict = True

    enabled: bool = honoured(False, "Send the records from rank 0.")
    project: str = honoured("deepspeed", "The W&B project.")
    group: str | None = honoured(None, "The W&B group of the run.")
    team: str | None = honoured(None, "The W&B entity that owns the project.")


class Monitors(BaseModel, frozen=True, extra="forbid"):
    """The three sections together, which DeepSpeed calls `monitor_config`."""

    tensorboard: FileMonitor = FileMonitor()
    csv_monitor: FileMonitor = FileMonitor()
    wandb: Wandb = Wandb()

    @property
    def enabled(self) -> bool:
        return self.tensorboard.enabled or self.csv_monitor.enabled or self.wandb.enabled
