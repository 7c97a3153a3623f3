import contextlib
import csv
import io
import os
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from dsbackend.config import load_config
from dsbackend.distributed import group as transport
from dsbackend.errors import ConfigError, UsageError
from dsbackend.log import logger
from dsbackend.observe import Observer, StepReport, comms
from dsbackend.observe.memory import see_memory_usage
from dsbackend.observe.timers import SynchronizedWallClockTimer
from tests.support.ranks import DEVICE, run_on_ranks

CPU = torch.device("cpu")


def observer_for(module=None, rank=0, **settings):
    return Observer(load_config({"train_batch_size": 8, **settings}), module or torch.nn.Linear(1, 1), CPU, rank)


def report(step):
    return StepReport(step, 8 * step, 0, [0.5 / step], 1024.0, torch.tensor(2.0))


def run_steps(observer, steps):
    for step in steps:
        for _ in range(2):
            with observer.phase("forward"):
                loss = torch.tensor(step / 2, requires_grad=True)
            with observer.phase("backward"):
                observer.record_loss(loss)
        with observer.phase("step"):
            pass
        observer.end_step(report(step))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def files(tmp_path):
    return {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level("INFO", logger.name)
    return caplog


def test_by_default_nothing_is_measured_or_printed(capsys, logged):
    observer = observer_for()
    run_steps(observer, [1, 2])
    assert not observer.monitor.enabled
    assert not observer.timers.get_timers()
    assert capsys.readouterr().out == logged.text == ""


def test_a_resumed_run_appends_to_its_csv_files(tmp_path):
    for steps in ([1, 2], [3]):
        observer = observer_for(csv_monitor=files(tmp_path), fp16={"enabled": True})
        run_steps(observer, steps)
        observer.close()
    rows = read_csv(tmp_path / "job/Train_Samples_train_loss.csv")
    assert rows == [["step", "train_loss"], ["0", "1.0"], ["8", "2.0"], ["16", "3.0"]]
    assert read_csv(tmp_path / "job/Train_Samples_loss_scale.csv")[1] == ["8", "1024.0"]


def test_a_tag_stays_text_and_stays_in_the_folder(tmp_path):
    observer_for(csv_monitor=files(tmp_path)).monitor.write_events([('../=SUM(1,"é")', torch.tensor([2]), 7)])
    (path,) = tmp_path.rglob("*.csv")
    assert path.parent == tmp_path / "job"
    assert read_csv(path) == [["step", '\'=SUM(1,"é")'], ["7", "2"]]


def test_tags_that_differ_never_share_a_file_even_after_a_resume(tmp_path):
    tags = ["a/b/c", "a_b/c", "a b/c", "a/b c", "a_b_c", "a_b_c-2", "é" * 300, "é" * 301]
    for step, order in enumerate((tags, tags[::-1])):
        observer_for(csv_monitor=files(tmp_path)).monitor.write_events([(tag, tags.index(tag), step) for tag in order])
    records = sorted(read_csv(path)[1:] for path in tmp_path.rglob("*.csv"))
    assert records == [[["0", str(number)], ["1", str(number)]] for number in range(len(tags))]
    assert read_csv(tmp_path / "job/a_b_c.csv")[1] == ["0", "0"]


def test_deepspeeds_file_is_continued_only_by_a_tag_that_matches_its_header(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/a_b.csv").write_text("step,b\n0,1\n")
    observer_for(csv_monitor=files(tmp_path)).monitor.write_events([("a_b", 5, 1), ("a/b", 2, 1)])
    assert read_csv(tmp_path / "job/a_b.csv") == [["step", "b"], ["0", "1"], ["1", "2"]]


def test_a_malformed_event_is_named(tmp_path):
    with pytest.raises(UsageError, match="'accuracy', 'high'"):
        observer_for(csv_monitor=files(tmp_path)).monitor.write_events([("accuracy", "high", 1)])


def test_a_monitor_that_cannot_write_warns_once_and_training_goes_on(tmp_path, logged):
    observer = observer_for(csv_monitor=files(tmp_path))
    (tmp_path / "job").rmdir()
    run_steps(observer, [1, 2])
    assert logged.text.count("cannot write") == 1
    (tmp_path / "job").mkdir()
    run_steps(observer, [3])
    assert read_csv(tmp_path / "job/Train_Samples_train_loss.csv")[1:] == [["16", "3.0"]]


def test_other_ranks_write_and_print_nothing(tmp_path, capsys, logged):
    observer = observer_for(rank=1, csv_monitor=files(tmp_path), steps_per_print=1, wall_clock_breakdown=True)
    run_steps(observer, [1])
    observer.monitor.write_events([("accuracy", 1, 1)])
    assert observer.monitor.enabled
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr().out == logged.text == ""


def open_under(path):
    with pytest.raises(ConfigError) as caught:
        observer_for(rank=dist.get_rank(), csv_monitor=files(path))
    return str(caught.value)


def test_an_unwritable_folder_is_an_error_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    for message in run_on_ranks(open_under, tmp_path / "file"):
        assert f"csv_monitor.output_path is '{tmp_path / 'file'}'" in message


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match="pip install wandb"):
        observer_for(wandb={"enabled": True})


WANDB_JOB = """
import wandb
from dsbackend.config import load_config
from dsbackend.observe.monitors import MonitorMaster

section = {"enabled": True, "project": "tiny", "group": "first", "team": "us"}
monitor = MonitorMaster(load_config({"train_batch_size": 1, "wandb": section}))
monitor.write_events([("Train/Samples/train_loss", 3.5, 0), ("Train/Samples/lr", 0.25, 8), ("last", 0, 9)])
run = wandb.run
print(run.offline, run.project, run.group, run.entity, run.summary["Train/Samples/lr"], run.step)
run.finish()
"""


@pytest.mark.slow
def test_wandb_receives_the_events_offline(tmp_path):
    folders = dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    environment = {**os.environ, **folders, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    job = subprocess.run([sys.executable, "-c", WANDB_JOB], env=environment, capture_output=True, timeout=120)
    assert job.stdout.decode().split() == ["True", "tiny", "first", "us", "0.25", "9"], job.stderr.decode()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"Train/Samples/train_loss" in record.read_bytes()


def test_progress_is_logged_at_the_interval(logged):
    run_steps(observer_for(steps_per_print=2), range(1, 6))
    first, second = logged.messages
    assert first.startswith("step=2, skipped=0, loss=2, lr=[0.25], grad_norm=2, samples/s=")
    assert second.startswith("step=4, skipped=0, loss=4, lr=[0.125]")


def test_breakdowns_cover_every_micro_batch_and_leave_out_evaluation(capsys):
    observer = observer_for(wall_clock_breakdown=True, memory_breakdown=True)
    with torch.no_grad(), observer.phase("forward"):
        assert not observer.timers("forward").is_running
    for _ in range(2):
        with observer.phase("backward"):
            time.sleep(0.01)
    observer.end_step(report(1))
    times, memory = capsys.readouterr().out.splitlines()
    assert float(re.fullmatch(r"step 1 time \(ms\) \| backward: (\S+)", times)[1]) >= 20
    assert re.match(r"step 1 memory after backward: .*host peak [\d.]+ [MG]iB", memory)


def test_a_failed_forward_leaves_nothing_running():
    model = torch.nn.Linear(2, 2)
    observer = observer_for(model, flops_profiler={"enabled": True, "profile_step": 0})
    with pytest.raises(RuntimeError), observer.phase("forward"):
        model(torch.ones(1, 3))
    assert not model._forward_hooks
    assert not observer.timers("forward").is_running


@pytest.mark.gpu
def test_a_timer_gives_its_latest_interval_and_its_total():
    timer = SynchronizedWallClockTimer(torch.device(DEVICE))("work")
    for _ in range(2):
        timer.start()
        torch.ones(64, 64, device=DEVICE).sum().item()
        time.sleep(0.01)
        timer.stop()
    assert 5 < timer.elapsed(reset=False) < timer.elapsed_total(reset=False) == pytest.approx(2 * timer.mean())
    assert timer.elapsed_total() > timer.elapsed_total() == 0
    with pytest.raises(UsageError, match="'work' is not running"):
        timer.stop()


def test_a_dropped_observer_stops_recording():
    observer = observer_for(comms_logger={"enabled": True})
    assert len(transport.listeners) == 1
    del observer
    assert not transport.listeners


def test_see_memory_usage_prints_only_when_forced(capsys):
    see_memory_usage("quiet")
    see_memory_usage("after loading", force=True)
    assert re.fullmatch(r"after loading: .*host peak .*\n", capsys.readouterr().out)


def summarize_collectives(settings):

    rank = dist.get_rank()
    observers = [observer_for(rank=rank, comms_logger={"enabled": True, **settings}) for _ in range(2)]
    world = transport.Group.world(CPU)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        for _ in range(3):
            world.all_gather(torch.empty(512), torch.ones(256), "test").wait()
        time.sleep(0.2 * rank)
        world.all_reduce(torch.ones(256), "test").wait()
        comms.log_summary(show_straggler=True)
    for observer in observers:
        observer.close()
    assert not transport.listeners
    return [re.split(r"\s\s+", line) for line in output.getvalue().splitlines()]


def test_the_summary_counts_each_collective_once_and_shows_a_late_rank():
    (header, gathers, reductions), other_rank = run_on_ranks(summarize_collectives, {})
    assert gathers[:4] == ["all_gather", "2.00 KiB", "2", "3"]
    assert reductions[:4] == ["all_reduce", "1.00 KiB", "2", "1"]
    assert header[-1] == "straggler ms" and float(reductions[-1]) > 0
    assert other_rank == []


def test_prof_ops_takes_deepspeeds_names_and_debug_names_the_caller():
    settings = {"prof_all": False, "prof_ops": ["all_gather_into_tensor"], "debug": True, "verbose": True}
    *verbose, _, gathers = run_on_ranks(summarize_collectives, settings)[0]
    assert [line[0].split(" | ")[0] for line in verbose] == ["comm op: all_gather in summarize_collectives"] * 3
    assert gathers[0] == "all_gather in summarize_collectives"
