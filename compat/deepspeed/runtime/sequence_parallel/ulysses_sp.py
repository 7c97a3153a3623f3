"""`deepspeed.runtime.sequence_parallel.ulysses_sp`."""

from dsbackend.parallel.sequence import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter
from dsbackend.parallel.sequence.tiling import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute

__all__ = [
    "TiledFusedLogitsLoss",
    "TiledMLP",
    "UlyssesSPAttentionHF",
    "UlyssesSPDataLoaderAdapter",
    "sequence_tiled_compute",
]
