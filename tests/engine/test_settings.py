"""Settings that are looked at when the engine starts: "auto", the offload folder and the start-up line."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

import dsbackend
from dsbackend.errors import ConfigError
from dsbackend.log import logger
from dsbackend_kernels import backend_name
from tests.support.jobs import Job, TinyModel, train
from tests.support.ranks import DEVICE, run_on_ranks


def start_with_unfilled_keys():
    job = Job(extra={"gradient_clipping": "auto", "bf16": {"enabled": "auto"}})
    with pytest.raises(ConfigError, match=r'gradient_clipping, bf16\.enabled are still "auto"'):
        job.start(2)
    with dsbackend.zero.Init(config_dict_or_path=job.config(3)):
        model = TinyModel()
    reference = dsbackend.initialize(model=model, config=job.config(3))[0]
    with torch.no_grad():
        assert reference(torch.zeros(1, 2, dtype=torch.long, device=DEVICE)).dtype is torch.float32
    reference.destroy()


def test_an_unfilled_auto_stops_training_but_not_a_reference_model():
    run_on_ranks(start_with_unfilled_keys)


def train_on_disk(key, folder):
    job = Job(steps=2)
    offloaded = replace(job, zero={key: {"device": "nvme", "nvme_path": str(folder)}})
    torch.testing.assert_close(train(offloaded.start(3), offloaded).weights, train(job.start(3), job).weights)


@pytest.mark.parametrize("key", ["offload_optimizer", "offload_param"])
def test_a_missing_nvme_path_is_made(key, tmp_path):
    run_on_ranks(train_on_disk, key, tmp_path / "runs/swap")
    assert (tmp_path / "runs/swap").is_dir()


def logged_under_a_client(log_level):
    handler, level = mock.Mock(level=logging.NOTSET), logger.level
    logger.setLevel(logging.WARNING)  # As the Trainer does.
    try:
        with mock.patch.object(logger, "handlers", [handler]):
            Job(extra={"log_level": log_level}).start(2).destroy()
    finally:
        logger.setLevel(level)
    return [call.args[0].getMessage() for call in handler.handle.call_args_list], backend_name(DEVICE)


def test_one_line_says_that_dsbackend_runs_even_if_a_client_has_turned_the_logger_down():
    ((line,), backend), (other_rank, _) = run_on_ranks(logged_under_a_client, None)
    assert line.startswith(f"dsbackend {dsbackend.version.__version__} is running: ZeRO stage 2") and "\n" not in line
    assert f"{backend} kernels" in line and not other_rank


def test_the_configs_own_log_level_hides_it():
    assert run_on_ranks(logged_under_a_client, "warning")[0][0] == []
