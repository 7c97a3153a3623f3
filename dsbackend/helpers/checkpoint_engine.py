"""`TorchCheckpointEngine`: single files in torch's format.

The engine's checkpoints do not go through it. open-instruct replaces `load` only so that DeepSpeed can unpickle its own
objects, and ours need no unpickling.
"""

from typing import Any

import torch

from dsbackend.checkpoint.format import storage
from dsbackend.checkpoint.format.paths import PathLike, as_path


class TorchCheckpointEngine:
    """Writes and reads one file at a time.

    Args:
        config_params: Not needed, because there is one way to write a file.
    """

    def __init__(self, config_params: object = None) -> None:
        pass

    def save(self, state_dict: Any, path: PathLike) -> None:
        """Write a file, which replaces an earlier one only once it is complete.

        Args:
            state_dict: What `torch.save` takes.
            path: The file.
        """
        with storage.replacing(as_path(path)) as temporary:
            torch.save(state_dict, temporary)

    def load(self, path: PathLike, map_location: Any = None) -> Any:
        """Read a file, without running any code that is in it.

        Args:
            path: The file.
            map_location: As for `torch.load`.

        Returns:
            What was saved.
        """
        with storage.on_local_disk(as_path(path)) as local:
            return torch.load(local, map_location=map_location, weights_only=True)
