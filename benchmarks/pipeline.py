"""A pipeline's step on dsbackend, the real DeepSpeed and torch.distributed.pipelining, side by side.

    python -m benchmarks.pipeline            step times, and each schedule's idle share beside its timeline's
    python -m benchmarks.pipeline --traffic 0.5 1 2 --model long-llama   step times on throttled links
    python -m benchmarks.pipeline --memory   peak memory against the number of micro-batches

All run the same layers, cut alike, in bf16 with fp32 master weights, AdamW and clipping. They take turns.

`--traffic 1` slows the link until a step's activations and gradients take as long to cross it as the first schedule's
step takes on a fast link. Both directions share the rate.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.harness import link, measure, report
from benchmarks.harness.contenders import ADAMW, CLIPPING, Job
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import DEADLINE, current_device, default_device, pinned_ranks
from dsbackend.parallel.pipeline.schedules import NAMES, Action, build_schedule
from dsbackend.parallel.pipeline.timeline import simulate
from tests.support.ranks import Ranks

STAGES = 2
Step = Callable[[list[Tensor]], Tensor | None]  # Takes a batch's tokens, and returns its loss on the last stage.


@dataclass(frozen=True)
class Row:
    contender: str
    schedule: str
    model: str
    micro_batches: int


class Block(nn.Module):
    """A decoder layer from one tensor to one tensor, which all three contenders can pass between stages."""

    def __init__(self, layer: nn.Module, rotary: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.layer, self.rotary = layer, rotary

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden, position_embeddings=self.rotary)


def make_layers(name: str) -> list[nn.Module]:
    model: Any = MODELS[name].build()
    tables = model.model.rotary_emb(torch.zeros(1), torch.arange(MODELS[name].tokens)[None])
    rotary = tuple(table.to(current_device(), torch.bfloat16) for table in tables)
    blocks = [Block(layer, rotary) for layer in model.model.layers]
    return [model.model.embed_tokens, *blocks, nn.Sequential(model.model.norm, model.lm_head)]


def loss_fn(logits: Tensor, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(-1, 1).flatten())


def on_engine(row: Row) -> Step:
    library = import_module(row.contender)
    library.init_distributed(dist.get_backend())
    config = Job(row.model, row.contender, accumulation=row.micro_batches).config()
    kind = library.pipe.PipelineModule
    if row.schedule == "dualpipev":
        kind = library.pipe.DualPipeVModule
    else:
        config["dsbackend"] = {"pipeline_schedule": row.schedule}
    module = kind(make_layers(row.model), num_stages=STAGES, loss_fn=loss_fn)
    engine, *_ = library.initialize(model=module, model_parameters=module.parameters(), config=config)
    return lambda batch: engine.train_batch(zip(batch, batch, strict=True))


def on_torch(row: Row) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    layers, rank, device = make_layers(row.model), dist.get_rank(), current_device()
    half = len(layers) // STAGES
    module = nn.Sequential(*layers[rank * half : (rank + 1) * half]).to(device)
    masters = [param.detach().clone() for param in module.parameters()]
    params = list(module.bfloat16().parameters())
    for master in masters:
        master.grad = torch.empty_like(master)
    grads: Any = [master.grad for master in masters]
    optimizer = torch.optim.AdamW(masters, fused=True, **ADAMW)
    schedule = Schedule1F1B(PipelineStage(module, rank, STAGES, device), row.micro_batches, loss_fn)

    def step(batch: list[Tensor]) -> Tensor | None:
        losses: list[Tensor] = []
        if rank == 0:
            schedule.step(torch.cat(batch))
        else:
            schedule.step(target=torch.cat(batch), losses=losses, return_outputs=False)
        with torch.no_grad():
            torch._foreach_copy_(grads, [param.grad for param in params])  # type: ignore[misc]
            squares = nn.utils.get_total_norm(grads).square()
            dist.all_reduce(squares)
            nn.utils.clip_grads_with_norm_(masters, CLIPPING, squares.sqrt())
            optimizer.step()
            torch._foreach_copy_(list(params), masters)
        module.zero_grad()
        return torch.stack(losses).mean().detach() if losses else None

    return step


class _Training:
    """A rank's side of a row."""

    def __init__(self, row: Row) -> None:
        self.row, self.count, self.loss = row, 0, None
        self.step = on_torch(row) if row.contender == "torch" else on_engine(row)

    def time_step(self) -> float:
        model, indices = MODELS[self.row.model], range(self.count, self.count + self.row.micro_batches)
        batch, self.count = [model.batch(index, 0, current_device())["input_ids"] for index in indices], indices.stop
        return measure.timed(lambda: setattr(self, "loss", self.step(batch)))


_training: _Training


def _build(row: Row) -> None:
    global _training
    _training = _Training(row)
    measure.reset_peak_memory()


def _time_step() -> float:
    return _training.time_step()


def _last_loss() -> float | None:
    return _training.loss and float(_training.loss)


def _trace_step() -> list[tuple[Action, float, float]]:
    """When each action of one step worked: from when its input had arrived to its end. Ranks share one clock."""
    from dsbackend.parallel.pipeline.executor import Executor
    from dsbackend.parallel.pipeline.links import Links

    timed_actions, perform, take = [], Executor.perform, Links.take
    start = 0.0

    def now() -> float:
        if current_device().type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def traced_perform(executor: Executor, action: Action, is_last: bool) -> None:
        nonlocal start
        start = now()
        perform(executor, action, is_last)
        timed_actions.append((action, start, now()))

    def traced_take(links: Links, message: Any) -> Tensor:
        nonlocal start
        buffer, start = take(links, message), now()
        return buffer

    with mock.patch.object(Executor, "perform", traced_perform), mock.patch.object(Links, "take", traced_take):
        _training.time_step()
    return timed_actions


def idle_shares(row: Row, traces: list[list[list[tuple[Action, float, float]]]]) -> dict[str, str]:
    """From a step's first action to its last. The update is no part of a timeline."""
    shares, costs = [], defaultdict(list)
    for by_stage in traces:
        timed_actions = [timed for own in by_stage for timed in own]
        length = max(end for _, _, end in timed_actions) - min(start for _, start, _ in timed_actions)
        shares.append(1 - sum(end - start for _, start, end in timed_actions) / (STAGES * length))
        for action, start, end in timed_actions:
            costs[action.kind, action.chunk].append(end - start)
    schedule = build_schedule(row.schedule, STAGES, row.micro_batches)
    with_costs = simulate(schedule, lambda action: statistics.median(costs[action.kind, action.chunk]))
    return {
        "idle": f"{statistics.median(shares):.1%}",
        "timeline": f"{simulate(schedule).bubble:.1%}",
        "timeline, measured costs": f"{with_costs.bubble:.1%}",
    }


@contextmanager
def _warm_ranks(rows: list[Row], options: argparse.Namespace) -> Iterator[dict[Row, Ranks]]:
    with ExitStack() as stack:
        ranks = {
            row: stack.enter_context(pinned_ranks(STAGES, options.device, verbose=options.verbose)) for row in rows
        }
        for row in rows:
            ranks[row].run(_build, row, deadline=DEADLINE)
            ranks[row].run(_time_step, deadline=DEADLINE)
        yield ranks


def _time_in_turns(ranks: dict[Row, Ranks], steps: int) -> dict[Row, list[float]]:
    times: dict[Row, list[float]] = defaultdict(list)
    for _ in range(steps):
        for row, own in ranks.items():
            times[row].append(max(own.run(_time_step, deadline=DEADLINE)))
    return times


def compare_times(rows: list[Row], options: argparse.Namespace) -> list[dict[str, object]]:
    traces = defaultdict(list)
    with _warm_ranks(rows, options) as ranks:
        times = _time_in_turns(ranks, options.steps)
        losses = {row: ranks[row].run(_last_loss)[-1] for row in rows}
        for row in [row for row in rows if row.contender == "dsbackend"] * options.traces:
            traces[row].append(ranks[row].run(_trace_step, deadline=DEADLINE))
    return [
        {
            "contender": row.contender,
            "schedule": row.schedule,
            "step (ms)": f"{1000 * statistics.median(times[row]):.0f}",
            "fastest": f"{1000 * min(times[row]):.0f}",
            "loss": f"{losses[row]:.3f}",
            **(idle_shares(row, traces[row]) if row in traces else {}),
        }
        for row in rows
    ]


def compare_links(rows: list[Row], options: argparse.Namespace) -> list[dict[str, object]]:
    """A line of median step times for the fast link, and one for each share of `--traffic`."""
    model = MODELS[options.model]
    hidden_states = model.tokens * model.settings["hidden_size"] * torch.bfloat16.itemsize
    megabits = 2 * (STAGES - 1) * options.micro_batches * hidden_states * 8 / 1e6

    def line(rate: int | None, times: dict[Row, list[float]]) -> dict[str, object]:
        traffic = f"{1000 * megabits / rate:.0f}" if rate else ""
        steps = {f"{row.contender}, {row.schedule}": f"{1000 * statistics.median(times[row]):.0f}" for row in rows}
        return {"Mbit/s": rate or "no limit", "traffic (ms)": traffic, **steps}

    link.set_rate(None)
    with _warm_ranks(rows, options) as ranks:
        fast = _time_in_turns(ranks, options.steps)
        table = [line(None, fast)]
        for share in options.traffic:
            rate = max(round(megabits / (share * statistics.median(fast[rows[0]]))), 1)
            link.set_rate(rate)
            table.append(line(rate, _time_in_turns(ranks, options.steps)))
    return table


def compare_memory(options: argparse.Namespace) -> list[dict[str, object]]:
    table = []
    for schedule in options.schedules:
        line: dict[str, object] = {"peak MiB of the first stage": schedule}
        for count in (4, 8, 32):
            with pinned_ranks(STAGES, options.device, verbose=options.verbose) as ranks:
                ranks.run(_build, Row("dsbackend", schedule, options.model, count), deadline=DEADLINE)
                ranks.run(_time_step, deadline=DEADLINE)
                line[f"{count} micro-batches"] = f"{ranks.run(measure.peak_memory)[0] / measure.MIB:.0f}"
        table.append(line)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=[name for name in MODELS if "llama" in name], default="deep-llama")
    parser.add_argument("--schedules", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--peers", nargs="*", choices=["deepspeed", "torch"], default=["deepspeed", "torch"])
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--steps", type=int, default=7, help="steps to time, after one that warms up")
    parser.add_argument("--traces", type=int, default=3, help="more steps, in which idle time is measured")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--memory", action="store_true")
    instead.add_argument("--traffic", nargs="+", type=float, metavar="SHARE", help="of a step on a fast link")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--verbose", action="store_true", help="show what the ranks print")
    options = parser.parse_args()
    if options.traffic:
        if min(options.traffic) <= 0 or options.device != "cpu":
            parser.error("--traffic takes shares above 0, and needs --device cpu")
        link.throttle(1)  # This enters the namespace. The rates are set later.
        os.environ.setdefault("DSBACKEND_TRANSPORT", link.TRANSPORT)
    pairs = [*(("dsbackend", name) for name in options.schedules), *((peer, "1f1b") for peer in options.peers)]
    rows = [Row(*pair, options.model, options.micro_batches) for pair in pairs]
    if options.memory:
        print(report.table(compare_memory(options)))
    elif options.traffic:
        print(report.table(compare_links(rows, options)))
    else:
        print(report.table(compare_times(rows, options), 2))
    print(report.hardware(options.device))


if __name__ == "__main__":
    main()
