"""Checkpoints: the format, and the conversions that `dsbackend checkpoint` offers.

None of these needs a GPU, model code, a process group or DeepSpeed. Only files that torch wrote need torch.

`job` saves and loads for a running job, and `tool` converts. Both open a path through `sources`, which gives the same
description, `format.contents.Checkpoint`, for our `format`, for `deepspeed_format` and for `huggingface` weights.
"""

from dsbackend.checkpoint.tool.export import export_deepspeed
from dsbackend.checkpoint.tool.merging import merge
from dsbackend.checkpoint.tool.reports import inspect, verify
from dsbackend.checkpoint.tool.splitting import import_deepspeed, split

__all__ = ["export_deepspeed", "import_deepspeed", "inspect", "merge", "split", "verify"]
