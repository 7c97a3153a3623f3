"""Checkpoints: the format, and the conversions that `dsbackend checkpoint` offers.

None of these needs a GPU, model code, a process group or DeepSpeed. Only files that torch wrote need torch.

Start reading at `contents`, the one description that every kind of checkpoint opens as. `manifest`, `shards` and
`folder` are our format on disk; `saving` and `loading` are what the ranks of a job do together.
"""

from dsbackend.checkpoint.tool.export import export_deepspeed
from dsbackend.checkpoint.tool.merging import merge
from dsbackend.checkpoint.tool.reports import inspect, verify
from dsbackend.checkpoint.tool.splitting import import_deepspeed, split

__all__ = ["export_deepspeed", "import_deepspeed", "inspect", "merge", "split", "verify"]
