"""One program, written for DeepSpeed, watched through the engine."""

import contextlib
import csv
import gc
import io
import weakref

import pytest
import torch

from tests.support.ranks import run_on_redirected_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed, with_torch_adam

WIDTH, MICRO_BATCH, NUM_UPDATES = 6, 2, 4


def config_for(folder, stage, **settings):
    files = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    schedule = {"total_num_steps": 6, "warmup_num_steps": 2, "warmup_min_lr": 0.01, "warmup_max_lr": 0.1}
    return {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage},
        "optimizer": {"type": "AdamW"},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "csv_monitor": files,
        **settings,
    }


def train(config):
    """Returns what was printed, and whether the engine was freed afterwards."""
    import deepspeed

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(2)))
    data = torch.utils.data.TensorDataset(torch.randn(32, WIDTH), torch.randn(32, WIDTH))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        engine = deepspeed.initialize(model=model, config=config)[0]
        for inputs, targets in engine.deepspeed_io(data, num_local_io_workers=0, pin_memory=False):
            loss = torch.nn.functional.mse_loss(engine(inputs.to(engine.device)), targets.to(engine.device))
            engine.backward(loss)
            engine.step()
        engine.monitor.write_events([("Eval/top 1", 0.75, engine.global_samples)])
        if "comms_logger" in config:
            deepspeed.comm.log_summary(show_straggler=True)
    alive = weakref.ref(engine)
    engine.destroy()
    del engine, loss
    gc.collect()
    return output.getvalue(), alive() is None


def read_records(folder):
    records = {}
    for path in (folder / "job").glob("*.csv"):
        header, *rows = csv.reader(path.read_text().splitlines())
        records[path.name] = (header, [int(step) for step, _ in rows], [float(value) for _, value in rows])
    return records


def test_the_csv_files_equal_deepspeeds(tmp_path):
    # The losses also show that the loader's order and the schedule are DeepSpeed's.
    run_on_real_deepspeed(train, with_torch_adam(config_for(tmp_path / "theirs", stage=2)))
    run_on_redirected_ranks(train, config_for(tmp_path / "ours", stage=2))
    ours, theirs = read_records(tmp_path / "ours"), read_records(tmp_path / "theirs")
    assert ours.keys() == theirs.keys() == {"Train_Samples_train_loss.csv", "Train_Samples_lr.csv", "Eval_top_1.csv"}
    for name, (header, steps, values) in theirs.items():
        assert ours[name] == (header, steps, pytest.approx(values, rel=1e-5))


def test_watching_everything_at_stage_3_changes_no_loss(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = config_for(tmp_path / "watched", stage=3, wall_clock_breakdown=True, memory_breakdown=True)
    config |= {"tensorboard": config["csv_monitor"], "flops_profiler": {"enabled": True}, "steps_per_print": 2}
    (printed, was_freed), other_rank = run_on_redirected_ranks(train, {**config, "comms_logger": {"enabled": True}})
    run_on_redirected_ranks(train, config_for(tmp_path / "plain", stage=3))

    _, steps, losses = read_records(tmp_path / "plain")["Train_Samples_train_loss.csv"]
    assert read_records(tmp_path / "watched")["Train_Samples_train_loss.csv"][1:] == (steps, losses)
    board = EventAccumulator(str(tmp_path / "watched/job")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("Train/Samples/train_loss")] == list(
        zip(steps, losses, strict=True)
    )
    assert len(board.Scalars("Train/Samples/elapsed_time_ms_step")) == NUM_UPDATES

    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert sum("time (ms) | forward" in line and "| backward" in line and "| step" in line for line in lines) == 4
    assert sum("memory after backward" in line for line in lines) == NUM_UPDATES
    assert lines.count(f"parameters {2 * (WIDTH + 1) * WIDTH}") == 1
    assert lines.count(f"forward flops {2 * 2 * MICRO_BATCH * WIDTH * WIDTH}") == 1
    assert any(line.startswith("reduce_scatter") for line in lines)
    assert was_freed
    assert other_rank == ("", True)
