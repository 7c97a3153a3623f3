"""The few lines that rank 0 logs at start-up."""

import json
import logging
from collections import Counter
from collections.abc import Mapping

from torch import nn

from dsbackend.config import Config
from dsbackend.device.targets import Tier
from dsbackend.log import log_always, logger
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.version import __version__
from dsbackend.zero.attributes import full_numel
from dsbackend.zero.bucket import slot_of
from dsbackend.zero.runtime import Runtime
from dsbackend_kernels import backend_name


def log_config_warnings(config: Config) -> None:
    for warning in config.warnings:
        logger.warning(warning)
    if config.leaves_dtype_open and config.model_dtype == "float32":
        logger.warning('No client has filled in the "auto" of fp16.enabled or bf16.enabled, so the model is in fp32.')


def log_summary(
    config: Config, model: nn.Module, runtime: Runtime, optimizer: ShardedOptimizer | None, fused: Mapping[str, int]
) -> None:
    mesh = runtime.mesh
    total = sum(full_numel(param) for param in model.parameters())
    trained = sum(sum(shard.bucket.layout.numels) for shard in optimizer.shards) if optimizer else 0
    sizes = {"tensor": mesh["tp"].size, "pipeline": mesh["pp"].size, "sequence": mesh["sp"].size}
    degrees = "".join(f" x {size} {name}" for name, size in sizes.items() if size > 1)
    ranks = f"{mesh['dp'].size} data{degrees} ranks" if degrees else f"{mesh.world.size} rank(s)"
    held = model_state_bytes(model, runtime, optimizer)
    lines = [
        f"dsbackend {__version__} is running: ZeRO stage {config.zero_optimization.stage} in {config.model_dtype} "
        f"on {ranks} ({mesh.device.type}, {backend_name(mesh.device.type)} kernels); "
        f"{total:,} parameters, {trained:,} trained",
        "model state per rank: "
        + ", ".join(f"{held[tier] / 2**20:,.1f} MiB on the {tier.name.lower()}" for tier in Tier if held[tier]),
    ]
    if fused:
        lines.append("fused kernels: " + ", ".join(f"{name} x{count}" for name, count in fused.items()))
    elif config.dsbackend.fused_kernels:
        lines.append("fused kernels: no module of this model is one that they replace")
    if config.keys_without_effect:
        lines.append("keys with nothing to tune here: " + ", ".join(config.keys_without_effect))
    if config.auto_keys:  # Clients such as OpenRLHF write these themselves, and none of them decides a result.
        lines.append('"auto" keys that take their defaults: ' + ", ".join(config.auto_keys))
    if config.dump_state:
        lines.append(json.dumps(config.model_dump(), indent=2, default=str))
    # The Trainer and Lightning turn the logger down, but their users too must see which backend has the job.
    log_always("\n  ".join(lines) if logger.isEnabledFor(logging.INFO) else lines[0], config.log_level)


def model_state_bytes(model: nn.Module, runtime: Runtime, optimizer: ShardedOptimizer | None) -> Counter[Tier]:
    """Weights, masters, optimizer state and reduced gradients. State that the user's optimizer makes is left out."""
    held: Counter[Tier] = Counter()
    held[Tier.DEVICE] = sum(param.nbytes for param in model.parameters() if not slot_of(param))
    for bucket in runtime.buckets:
        held[bucket.weights.target.tier] += bucket.weights.numel * bucket.dtype.itemsize
        held[Tier.DEVICE] += bucket.writes.device_bytes
    for shard in optimizer.shards if optimizer else ():
        held[shard.target.tier] += shard.nbytes
    return held
