"""Where reports go."""

import torch.distributed as dist


def global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def show(text: str) -> None:
    """Print a report that was asked for. The logger will not do: the Trainer and Lightning turn it down to warnings."""
    print(text, flush=True)
