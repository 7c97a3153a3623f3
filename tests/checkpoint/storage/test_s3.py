"""Saves, loads and the tool at URLs, against an S3 server on the loopback."""

import io
import itertools
import os
import secrets
import subprocess
import sys
import traceback
from argparse import Namespace
from functools import partial
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load, load_file, save_file

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint import background
from dsbackend.checkpoint.format import latest, remote, storage
from dsbackend.checkpoint.format.paths import as_path
from dsbackend.cli import main
from dsbackend.errors import CheckpointError, ConfigError
from dsbackend.helpers import universal
from tests.checkpoint.jobs import Job, plain_run, train, weights_of
from tests.checkpoint.storage import s3_server
from tests.checkpoint.stored_jobs import DATA
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def running():
    server = s3_server.S3Server()
    patches = s3_server.use(server.endpoint)
    yield server
    for patch in patches:
        patch.stop()
    server.close()


@pytest.fixture
def server(running):
    running.requests.clear()
    yield running
    running.fails = lambda request: False
    running.code = "InternalError"


@pytest.fixture
def s3(server):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def url(s3):
    s3.mkdir(bucket := f"bucket-{secrets.token_hex(4)}")
    return f"s3://{bucket}/run"


def use_server(endpoint):
    s3_server.use(endpoint)


@pytest.fixture(scope="module")
def ranks(running):
    with Ranks(2, setup=partial(use_server, running.endpoint)) as ranks:
        yield ranks


def save(url, steps, tag=None, **options):
    """Returns the error, if there is one."""
    engine = Job(3, extra={"dsbackend": options}).start(dsbackend)
    train(engine, range(steps))
    try:
        engine.save_checkpoint(url, tag)
        background.wait()
    except CheckpointError as error:
        return "".join(traceback.format_exception(error))


def resume(url, stage=3):
    engine = Job(stage, seed=1).start(dsbackend)
    engine.load_checkpoint(url)
    steps = engine.global_steps
    train(engine, range(steps, 3))
    torch.testing.assert_close(weights_of(dsbackend, engine), plain_run(3)[0].state_dict())
    return steps


def test_a_job_resumes_and_each_rank_reads_only_its_ranges(ranks, server, s3, url, tmp_path):
    assert ranks.run(save, url, 1, keep_checkpoints=1) == [None, None]
    assert ranks.run(save, url, 2, keep_checkpoints=1, async_checkpoint=True) == [None, None]
    assert {path.rpartition("/")[2] for path in s3.ls(url)} == {"global_step2", "latest", "zero_to_fp32.py"}

    server.requests.clear()
    assert ranks.run(resume, url) == [2, 2]
    ranges = [request.range for request in server.requests if request.method == "GET" and "shard-" in request.path]
    spans = [tuple(map(int, text.removeprefix("bytes=").split("-"))) for text in ranges]
    facts = checkpoint.inspect(url)
    headers = sum(stop + 1 for start, stop in spans if start == 0)
    assert sum(stop + 1 - start for start, stop in spans) - headers < facts["bytes"]

    for path in s3.find(url):
        assert b"dummy-" not in s3.cat_file(path)
    s3.get(url, str(tmp_path / "copy"), recursive=True)
    assert ranks.run(resume, tmp_path / "copy", 1) == [2, 2]


def test_damage_is_found(s3, url):
    s3.put(str(DATA / "zero3_bf16"), url, recursive=True)
    assert checkpoint.verify(url)["ok"]
    shard = s3.glob(f"{url}/*/shard-00001-*")[0]
    data = bytearray(s3.cat_file(shard))
    data[-1] ^= 1
    s3.pipe_file(shard, bytes(data))
    assert f"s3://{shard} is damaged" in checkpoint.verify(url)["problems"][0]


def test_passing_errors_are_retried_and_lasting_ones_keep_the_checkpoint(ranks, server, url):
    seen = set()

    def fails_once(request):
        is_new = (request.method, request.path) not in seen and request.method != "HEAD"
        seen.add((request.method, request.path))
        return is_new

    server.fails = fails_once
    assert ranks.run(save, url, 1, "last") == [None, None]
    server.fails = lambda request: request.method == "PUT" and "shard-00001" in request.path
    for error in ranks.run(save, url, 2, "last"):
        assert "Try again, ***" in error
        assert "dummy-" not in error
    server.fails = fails_once
    assert ranks.run(resume, url) == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("tag", ["old", "new"])
def test_a_save_that_is_cut_off_at_any_request_leaves_a_checkpoint(ranks, server, url, tag):
    found = set()
    for moment in itertools.count():
        ranks.run(save, f"{url}{moment}", 1, "old")
        changes = itertools.count()
        server.fails = lambda r, moment=moment, changes=changes: (
            r.method not in ("GET", "HEAD") and next(changes) >= moment
        )
        ranks.run(save, f"{url}{moment}", 2, tag, keep_checkpoints=1)
        server.fails = lambda request: False
        found.update(ranks.run(resume, f"{url}{moment}"))
        if next(changes) <= moment:
            break
    assert found == {1, 2}


def test_an_upload_goes_in_parts_and_a_failed_one_leaves_nothing(server, s3, url):
    def fill(append, fails=False):
        for _ in range(11):
            append(memoryview(bytes(1 << 20)))
        if fails:
            raise KeyboardInterrupt

    with mock.patch.object(remote, "_PART_BYTES", 5 << 20):
        storage.create(as_path(url), fill, 11 << 20)
        assert sum("partNumber" in request.query for request in server.requests) == 3
        with pytest.raises(KeyboardInterrupt):
            storage.create(as_path(f"{url}2"), partial(fill, fails=True), 11 << 20)
    assert s3.size(url) == 11 << 20
    assert not s3.exists(f"{url}2")
    assert not s3.list_multipart_uploads(url.split("/")[2])


def test_an_outage_does_not_pass_for_an_empty_directory(ranks, server, url):
    server.fails = lambda request: True
    for _, succeeded, error in ranks.outcomes(resume, url):
        assert not succeeded
        assert "CheckpointError" in error


def test_missing_credentials_and_buckets_are_named(server, s3, tmp_path):
    with pytest.raises(CheckpointError, match="bucket does not exist"):
        checkpoint.split(DATA / "zero0_fp32", "s3://no-such-bucket/run", 1)
    assert not s3.exists("no-such-bucket")
    with pytest.raises(CheckpointError, match="bucket does not exist"):  # A job must not start afresh.
        latest.read(as_path("s3://no-such-bucket/run"), "latest")

    with mock.patch.dict(os.environ), mock.patch.dict(fsspec.config.conf["s3"], skip_instance_cache=True):
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        with pytest.raises(CheckpointError, match="Unable to locate credentials"):
            checkpoint.inspect("s3://bucket/run")


@pytest.mark.parametrize("text", ["s3://key:hid/den@bucket/run", "s3://bucket/run?signature=hid/den"])
def test_credentials_in_a_url_are_refused_and_not_repeated(server, text):
    result = CliRunner().invoke(main, ["checkpoint", "verify", text])
    assert result.exit_code == 1
    assert "password or a query" in result.output
    assert "hid" not in result.output
    assert not server.requests


@pytest.mark.parametrize("protocol", ["s3", "memory"])
def test_the_tool_reads_and_writes_urls(protocol, url, tmp_path):
    url = url.replace("s3", protocol, 1)
    weights = {"0.weight": torch.rand(5, 3), "0.bias": torch.rand(5).half(), "1.weight": torch.rand(3, 3)}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "mine"}')
    for arguments in [
        ["merge", tmp_path, f"{url}/model", "--max-shard-size", "64"],
        ["split", f"{url}/model", f"{url}/ours", "--world-size", "2"],
        ["split", f"{url}/model", f"{url}/ours", "--world-size", "1", "--force"],
        ["export", f"{url}/ours", f"{url}/theirs", "--world-size", "1", "--stage", "0"],
        ["merge", f"{url}/theirs", f"{url}/model", "--force"],
        ["verify", f"{url}/model"],
        ["merge", f"{url}/ours", tmp_path / "back.safetensors"],
    ]:
        result = CliRunner().invoke(main, ["checkpoint", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    model = as_path(f"{url}/model")
    assert [path.name for path in model.iterdir()] == ["model.safetensors"]  # The earlier merge's config is gone.
    assert len(list(as_path(f"{url}/ours").glob("*/shard-*"))) == 1
    for found in (load((model / "model.safetensors").read_bytes()), load_file(tmp_path / "back.safetensors")):
        torch.testing.assert_close(found, weights, rtol=0, atol=0, check_dtype=False)


def test_a_failed_upload_leaves_the_earlier_output(server, s3, url):
    checkpoint.merge(DATA / "zero0_fp32", url, max_shard_size=500)
    before = s3.cat(url, recursive=True, on_error="omit")
    server.fails = lambda request: request.method == "PUT" and "-00002-of" in request.path
    with pytest.raises(CheckpointError, match="Try again"):
        checkpoint.merge(DATA / "zero0_fp32", url, dtype="bf16", max_shard_size=250, overwrite=True)
    assert s3.cat(url, recursive=True, on_error="omit") == before


def test_odd_names_are_plain_keys(s3, url):
    for name in ["a::b", "loss=0.5 [best]*", "é#1+%20"]:
        storage.write(path := as_path(url) / name / "file", name.encode())
        assert s3.cat_file(f"{url}/{name}/file") == path.read_bytes() == name.encode()
        assert list(path.parent.iterdir()) == [path]
        storage.delete_folder(path.parent)
    with pytest.raises(CheckpointError, match="for a version"):
        storage.write(as_path(url) / "a?versionId=1" / "file", b"")
    assert not s3.find(url)


def test_a_url_never_passes_for_a_local_path_or_another_bucket():
    for given in (" s3://bucket/run\n", "S3://bucket/run", Path("s3://bucket/run")):
        assert str(as_path(given)) == "s3://bucket/run"
    assert str(as_path(Path("hdfs://node:8020/run"))) == "hdfs://node:8020/run"
    assert as_path("trial:/run") == Path("trial:/run")
    assert as_path("file://localhost/run") == Path("/run")
    with pytest.raises(CheckpointError, match="names no bucket"):
        as_path("s3:///run")


def test_a_password_in_the_endpoint_is_not_repeated():
    def fail(*_, **__):
        raise ConnectionError('Could not connect to "http://me:hidden@127.0.0.1:9/bucket"')

    with mock.patch("fsspec.core.url_to_fs", fail), pytest.raises(CheckpointError, match=r"http://\*\*\*@127"):
        as_path("memory://run").is_on_object_store()


def test_an_upload_that_was_damaged_on_its_way_is_retried(server, s3, url):
    puts = itertools.count()
    server.code, server.fails = "BadDigest", lambda request: request.method == "PUT" and next(puts) == 0
    storage.write(as_path(url), b"whole")
    assert s3.cat_file(url) == b"whole"


def test_deleting_gives_up_once_the_store_is_down(server, url):
    server.fails = lambda request: True
    storage.delete(as_path(url) / str(number) for number in range(500))
    assert len({request.path for request in server.requests}) < 50


def test_a_failed_replacement_keeps_the_file_where_writes_are_in_place(url):
    path = as_path(url.replace("s3", "memory", 1)) / "weights"
    storage.write(path, b"old")
    with (
        mock.patch("fsspec.implementations.memory.MemoryFile.write", side_effect=OSError(28, "No space")),
        pytest.raises(CheckpointError, match="No space"),
        storage.replacing(path) as local,
    ):
        local.write_bytes(b"new")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_universal_copy_may_go_to_a_url(url):
    tag = DATA / "zero0_fp32/global_step3"
    universal.main(Namespace(input_folder=tag, output_folder=f"{url}/copy"))
    assert checkpoint.verify(url)["ok"]


def save_beside_local_files(url, path):
    """As Accelerate does, which takes the URL for a path."""
    engine = Job(3, extra={"comet": {"enabled": False, "api_key": "dummy-key"}}).start(dsbackend)
    with mock.patch("dsbackend.checkpoint.job.state.logger") as logger, pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        os.makedirs(url, exist_ok=True)
        Path(url, "scheduler.bin").touch()
        engine.save_checkpoint(url)
    engine.save_16bit_model(url)
    return str(logger.warning.call_args), weights_of(dsbackend, engine)


def test_files_that_stay_local_are_named_and_keys_stay_out_of_the_manifest(ranks, s3, url, tmp_path):
    (warning, weights), _ = ranks.run(save_beside_local_files, url, tmp_path)
    assert "scheduler.bin is on this machine" in warning
    assert b"dummy-" not in s3.cat_file(f"{url}/global_step0/manifest.json")
    torch.testing.assert_close(torch.load(io.BytesIO(s3.cat_file(f"{url}/pytorch_model.bin"))), weights)


LAST_SAVE = """
import sys, time
from dsbackend.checkpoint import background
from dsbackend.checkpoint.format import paths, retries, storage
retries.DELAYS = []
background.start(lambda: (time.sleep(0.1), storage.write(paths.as_path(sys.argv[1]), b"last")), "it")
"""


@pytest.mark.slow
def test_a_background_upload_goes_on_while_python_exits(server, s3, url):
    """The client looks a host's name up in a thread pool."""
    by_name = {"AWS_ENDPOINT_URL": server.endpoint.replace("127.0.0.1", "localhost"), "no_proxy": "localhost"}
    subprocess.run([sys.executable, "-c", LAST_SAVE, url], env=os.environ | by_name, check=True, timeout=60)
    assert s3.cat_file(url) == b"last"


def test_an_old_output_that_cannot_be_deleted_is_not_mixed_with_the_new(server, url):
    checkpoint.export_deepspeed(DATA / "zero0_fp32", url, 2, 1)
    server.fails = lambda request: request.method == "DELETE" and "optim_states" in request.path
    with pytest.raises(CheckpointError, match=r"Cannot delete.*The new output is whole in"):
        checkpoint.export_deepspeed(DATA / "zero0_fp32", url, 1, 1, overwrite=True)


@pytest.mark.parametrize(
    ("output_dir", "options", "way_out"),
    [("s3://bucket/run", {}, "Mount the storage"), ("run", {"keep_checkpoints": 2}, "save_total_limit")],
)
def test_the_trainer_refuses_what_could_not_work_before_it_trains(output_dir, options, way_out):
    from dsbackend.helpers.trainer import train_resumably

    trainer, train = mock.Mock(), mock.Mock()
    trainer.args.output_dir = output_dir
    trainer.accelerator.state.deepspeed_plugin.deepspeed_config = {"dsbackend": options}
    with pytest.raises(ConfigError, match=way_out):
        train_resumably(train, trainer)
    assert not train.called
