"""Expert, tensor and sequence parallelism on 2 ranks, beside the peers: `python -m benchmarks.parallel [PARTS]`.

Every contender has ranks of its own, and they take turns step by step, so that drift in the machine hits all alike.
"""

import argparse
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.harness.contenders import ADAMW, CLIPPING
from benchmarks.harness.measure import MIB, timed
from benchmarks.harness.models import Model
from benchmarks.harness.ranks import current_device, default_device, pinned_ranks
from benchmarks.harness.report import hardware, table

WORLD, WARM_UP_STEPS = 2, 2
HIDDEN, NUM_EXPERTS, TOKENS = 512, 8, 2048
_LLAMA_SIZES = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1408, "vocab_size": 8192}
LLAMA = Model("llama", {**_LLAMA_SIZES, "num_attention_heads": 8, "num_key_value_heads": 4}, tokens=512, steps=10)

_step: Callable[[], Tensor]  # A rank's contender.


class Mixture(nn.Module):
    """One MoE layer with DeepSpeed's defaults: a capacity factor of 1, and a sampled second expert."""

    def __init__(self, library: str, inner: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        expert = nn.Sequential(nn.Linear(HIDDEN, inner), nn.GELU(), nn.Linear(inner, HIDDEN))
        self.moe = importlib.import_module(library).moe.layer.MoE(HIDDEN, expert, NUM_EXPERTS, ep_size=WORLD, k=2)

    def forward(self, tokens: Tensor) -> Tensor:
        output, balance_loss, _ = self.moe(tokens)
        return output.float().square().mean() + 0.01 * balance_loss


def make_engine(library: str, model: nn.Module, mpu: Any = None, **sections: Any) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIPPING,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
        "zero_optimization": {"stage": 1},
        **sections,
    }
    initialize = importlib.import_module(library).initialize
    return initialize(model=model, model_parameters=list(model.parameters()), config=config, mpu=mpu)[0]


def use_engine(engine: Any, forward: Callable[[], Tensor]) -> None:
    def step() -> Tensor:
        loss = forward()
        engine.backward(loss)
        engine.step()
        return loss

    global _step
    _step = step


def moe_tokens(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(1, count, HIDDEN, generator=generator).to(current_device(), torch.bfloat16).requires_grad_()


def set_up_moe(library: str, inner: int) -> None:
    engine, tokens = make_engine(library, Mixture(library, inner)), moe_tokens(TOKENS)
    use_engine(engine, lambda: engine(tokens.detach().requires_grad_()))


def set_up_experts_alone(inner: int) -> None:
    """The experts' forward and backward on full batches, with nothing else: what no engine can go below."""
    experts = Mixture("dsbackend", inner).moe.deepspeed_moe.experts.deepspeed_experts
    experts.to(current_device(), torch.bfloat16)
    tokens = moe_tokens(WORLD * 2 * TOKENS // NUM_EXPERTS)

    def step() -> Tensor:
        outputs = [expert(tokens) for expert in experts]
        torch.autograd.backward(outputs, [tokens.detach()] * len(outputs))
        experts.zero_grad()
        return torch.tensor(torch.nan)

    global _step
    _step = step


def set_up_autotp(library: str) -> None:
    engine = make_engine(library, LLAMA.build(), tensor_parallel={"autotp_size": WORLD})
    batch = LLAMA.batch(0, 0, current_device())
    use_engine(engine, lambda: engine(**batch).loss)


def set_up_dtensor() -> None:
    """The same cuts with `parallelize_module`. The weights are bf16 with no fp32 master, which is in its favour."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    device = current_device()
    model = LLAMA.build().to(device, torch.bfloat16)
    plan: dict[str, Any] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"model.layers.*.{name}"] = ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = RowwiseParallel()
    parallelize_module(model, init_device_mesh(device.type, (WORLD,)), plan)
    # torch's fused optimizer and its clipping take plain tensors and DTensors only apart.
    split = [param for param in model.parameters() if isinstance(param, DTensor)]
    whole = [param for param in model.parameters() if not isinstance(param, DTensor)]
    optimizer = torch.optim.AdamW([{"params": split}, {"params": whole}], fused=True, **ADAMW)
    batch = LLAMA.batch(0, 0, device)

    def step() -> Tensor:
        loss = model(**batch).loss
        loss.backward()
        norms: list[Any] = [nn.utils.get_total_norm([param.grad for param in params]) for params in (split, whole)]
        norm = torch.hypot(norms[0].full_tensor(), norms[1])
        for params in (split, whole):
            nn.utils.clip_grads_with_norm_(params, CLIPPING, norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    global _step
    _step = step


def timed_step() -> tuple[float, float]:
    losses: list[Tensor] = []
    seconds = timed(lambda: losses.append(_step()))
    return seconds, losses[0].item()


def race(contenders: dict[str, tuple[Any, ...]], device: str, steps: int) -> list[dict[str, object]]:
    """A row for each contender, which is a set-up function and its arguments. The first is the one compared with."""
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        teams = {name: stack.enter_context(pinned_ranks(WORLD, device)) for name in contenders}
        for name, set_up in contenders.items():
            teams[name].run(*set_up, deadline=1800)
        for _ in range(WARM_UP_STEPS + steps):
            for name, ranks in teams.items():
                seconds, losses = zip(*ranks.run(timed_step), strict=True)
                results[name].append((max(seconds), losses[0]))
    times = {name: median(seconds for seconds, _ in rows[WARM_UP_STEPS:]) for name, rows in results.items()}
    ours = next(iter(times.values()))
    return [
        {
            "": name,
            "ms": f"{1000 * time:.0f}",
            "x ours": f"{time / ours:.2f}",
            "first loss": f"{results[name][0][1]:.4f}",
        }
        for name, time in times.items()
    ]


def kept_for_backward(engine: Any, forward: Callable[[], Tensor]) -> float:
    """MiB of activations that autograd holds at the end of forward."""
    weights = {param.untyped_storage().data_ptr() for param in engine.parameters()}
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = forward()
    engine.backward(loss)
    return sum(size for address, size in sizes.items() if address not in weights) / MIB


def peak_of_tensors(work: Callable[[], object]) -> float:
    """MiB of tensors that `work` has allocated at its highest point."""
    if current_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / MIB
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / MIB


def memory_row(engine: Any, forward: Callable[[], Tensor]) -> dict[str, float]:
    kept = kept_for_backward(engine, forward)
    return {"kept for backward": kept, "peak": peak_of_tensors(lambda: engine.backward(forward()))}


def moe_memory(count: int) -> dict[str, float]:
    engine, tokens = make_engine("dsbackend", Mixture("dsbackend", 4 * HIDDEN)), moe_tokens(count)
    return memory_row(engine, lambda: engine(tokens))


def sequence_memory(length: int) -> dict[str, float]:
    from dsbackend.parallel.sequence import UlyssesSPAttentionHF

    model, degree = LLAMA.build(), dist.get_world_size()
    engine = make_engine("dsbackend", model, UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", degree, 1))
    positions = torch.arange(length, device=current_device())[None].chunk(degree, 1)[dist.get_rank()]
    batch = dict.fromkeys(("input_ids", "position_ids", "labels", "shift_labels"), positions)
    # With a mask that is all ones, transformers makes none of the length squared.
    return memory_row(engine, lambda: engine(**batch, attention_mask=torch.ones_like(positions)).loss)


def largest(rows: list[dict[str, float]]) -> dict[str, str]:
    return {f"{key}, MiB": f"{max(row[key] for row in rows):.1f}" for key in rows[0]}


def main() -> None:
    parts = ("moe", "tensor", "memory")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART", help=f"some of {', '.join(parts)}")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--expert-width", type=int, default=4 * HIDDEN)
    parser.add_argument("--device", default=default_device(), choices=("cpu", "cuda"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(parts)}")
    print(hardware(options.device))

    if "moe" in options.parts:
        contenders = {
            "dsbackend": (set_up_moe, "dsbackend", options.expert_width),
            "DeepSpeed": (set_up_moe, "deepspeed", options.expert_width),
            "the experts alone": (set_up_experts_alone, options.expert_width),
        }
        print(f"\nAn MoE step\n{table(race(contenders, options.device, options.steps))}", flush=True)
    if "tensor" in options.parts:
        contenders = {
            "dsbackend": (set_up_autotp, "dsbackend"),
            "DeepSpeed AutoTP": (set_up_autotp, "deepspeed"),
            "torch DTensor": (set_up_dtensor,),
        }
        print(f"\nA tensor-parallel Llama step\n{table(race(contenders, options.device, options.steps))}", flush=True)
    if "memory" in options.parts:
        with pinned_ranks(WORLD, options.device) as ranks:
            rows = [{"tokens": count, **largest(ranks.run(moe_memory, count))} for count in (2048, 4096, 8192)]
        print(f"\nMoE memory per rank\n{table(rows)}")
        rows = []
        for degree in (1, WORLD):
            with pinned_ranks(degree, options.device) as ranks:
                rows.append({"degree": degree, **largest(ranks.run(sequence_memory, 2048))})
        print(f"\nLlama memory per rank under sequence parallelism, 2048 tokens\n{table(rows)}")


if __name__ == "__main__":
    main()
