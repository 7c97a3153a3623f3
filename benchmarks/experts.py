"""A Qwen3-MoE with `expert_parallel`, beside stage 3 without it and DeepSpeed: `python -m benchmarks.experts`.

Every contender has ranks of its own, and they take turns step by step, so that drift in the machine hits all alike.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.harness.arguments import positive
from benchmarks.harness.ranks import current_device, default_device
from benchmarks.harness.report import hardware, table
from benchmarks.parallel import WORLD, make_engine, race, use_engine

VOCABULARY = 4096


def build_model(options: argparse.Namespace) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=VOCABULARY,
        hidden_size=options.hidden,
        moe_intermediate_size=options.hidden * 3 // 8,  # As in Qwen3-30B-A3B, and so is the share of active experts.
        num_experts=options.experts,
        num_experts_per_tok=max(options.experts // 16, 1),
        num_hidden_layers=options.layers,
        head_dim=64,
        num_attention_heads=options.hidden // 64,
        num_key_value_heads=max(options.hidden // 256, 1),
        use_cache=False,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def set_up(library: str, options: argparse.Namespace, stage: int, expert_parallel: dict[str, Any]) -> None:
    sections = {"zero_optimization": {"stage": stage}, "expert_parallel": expert_parallel}
    engine = make_engine(library, build_model(options), **sections)
    generator = torch.Generator().manual_seed(dist.get_rank())

    def forward() -> torch.Tensor:
        # New tokens in each step: on one batch the router would soon favour a few experts.
        ids = torch.randint(VOCABULARY, (1, options.tokens), generator=generator).to(current_device())
        return engine(input_ids=ids, labels=ids).loss

    use_engine(engine, forward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 512, "experts": 128, "layers": 2, "tokens": 256, "steps": 12}.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--device", default=default_device(), choices=("cpu", "cuda"))
    options = parser.parse_args()

    with torch.device("meta"):
        sizes = {name: param.numel() for name, param in build_model(options).named_parameters()}
    total = sum(sizes.values())
    share = sum(size for name, size in sizes.items() if ".experts." in name) / total
    print(hardware(options.device))
    print(f"{total / 1e6:.0f}M weights, {share:.0%} of them in experts; {options.tokens} tokens a rank; bf16")

    spread = {"enabled": True, "autoep_size": WORLD}
    contenders = {
        "dsbackend, expert_parallel, stage 1": (set_up, "dsbackend", options, 1, spread),
        "dsbackend, expert_parallel, stage 3": (set_up, "dsbackend", options, 3, spread),
        "dsbackend, stage 3 alone": (set_up, "dsbackend", options, 3, {"enabled": False}),
        "DeepSpeed AutoEP, stage 1": (set_up, "deepspeed", options, 1, spread),
    }
    print(table(race(contenders, options.device, options.steps)))


if __name__ == "__main__":
    main()
