"""A GPT of `dsbackend.parallel`'s layers. The same code runs in every tensor-parallel mode, and in one process."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from dsbackend import parallel

SEQUENCE_DIM = 1


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 256
    length: int = 64
    width: int = 64
    head_size: int = 8
    blocks: int = 2
    sequence_dim: int | None = SEQUENCE_DIM  # With None, the mode "1d" replicates the hidden states.


class Embeddings(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        options = {"sequence_dim": sizes.sequence_dim, "init_method": lambda weight: weight.normal_(std=0.02)}
        self.tokens = parallel.VocabParallelEmbedding(sizes.vocabulary, sizes.width, **options)
        self.positions = parallel.VocabParallelEmbedding(sizes.length, sizes.width, **options)

    def forward(self, ids):
        """Every rank is given the whole batch, and returns its part of the hidden states."""
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device).expand_as(ids))


class Block(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        width, split = sizes.width, {"sequence_dim": sizes.sequence_dim}
        self.head_size = sizes.head_size
        self.attention_norm = parallel.ParallelLayerNorm(width, **split)
        self.qkv = parallel.ColumnParallelLinear(
            width, 3 * width, sections=[width] * 3, head_size=sizes.head_size, **split
        )
        self.out = parallel.RowParallelLinear(width, width, **split)
        self.mlp_norm = parallel.ParallelLayerNorm(width, **split)
        self.up = parallel.ColumnParallelLinear(width, 4 * width, **split)
        self.down = parallel.RowParallelLinear(4 * width, width, **split)

    def forward(self, x):
        # A column layer leaves each rank whole sequences and whole heads, so attention needs no other rank.
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, self.head_size)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.vocabulary = sizes.vocabulary
        self.embeddings = Embeddings(sizes)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.blocks))
        self.norm = parallel.ParallelLayerNorm(sizes.width, sequence_dim=sizes.sequence_dim)
        self.head = parallel.ColumnParallelLinear(sizes.width, sizes.vocabulary, False, sequence_dim=sizes.sequence_dim)
        self.head.weight = self.embeddings.tokens.weight

    def forward(self, ids, labels):
        x = self.embeddings(ids)
        for block in self.blocks:
            x = block(x)
        return parallel.vocab_parallel_cross_entropy(self.head(self.norm(x)), labels, vocab_size=self.vocabulary)
