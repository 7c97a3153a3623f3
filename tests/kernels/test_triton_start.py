"""Triton's cache folder, and a Triton that cannot start."""

import os
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest

from dsbackend_kernels import backends
from dsbackend_kernels.triton_cache import use_local_cache


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with mock.patch.dict(os.environ):
        os.environ.pop("TRITON_HOME", None)
        os.environ.pop("TRITON_CACHE_DIR", None)
        yield tmp_path


def chosen_cache():
    use_local_cache()
    folder = os.environ.pop("TRITON_CACHE_DIR", None)
    return folder and Path(folder)


def test_the_cache_is_private_and_is_used_again(temporary):
    temporary.chmod(0o1777)
    folder = chosen_cache()
    assert folder.parent == temporary and stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert chosen_cache() == folder


@pytest.mark.parametrize("kind", ["link", "file", "open", "another user's"])
def test_a_name_that_is_taken_is_not_trusted(kind, temporary):
    usual = chosen_cache()
    status = list(usual.lstat())
    if kind == "open":
        usual.chmod(0o777)
    elif kind == "another user's":
        status[stat.ST_UID] += 1
    else:
        moved = usual.rename(temporary / "elsewhere")
        usual.symlink_to(moved) if kind == "link" else usual.touch(0o700)
    lstat = (lambda path: os.stat_result(status)) if kind == "another user's" else Path.lstat
    with mock.patch.object(Path, "lstat", lstat):
        folder = chosen_cache()
    assert folder != usual and folder.parent == temporary and stat.S_IMODE(folder.lstat().st_mode) == 0o700


def test_triton_keeps_its_default_where_code_is_unsafe_or_cannot_run(temporary):
    with mock.patch("os.statvfs", return_value=mock.Mock(f_flag=os.ST_NOEXEC)):
        assert chosen_cache() is None
    temporary.chmod(0o777)
    assert chosen_cache() is None


def test_the_users_choice_stands(temporary):
    os.environ["TRITON_CACHE_DIR"] = "/chosen"
    assert chosen_cache() == Path("/chosen")
    os.environ["TRITON_HOME"] = "/chosen"
    assert chosen_cache() is None


def test_a_triton_that_cannot_start_is_logged(temporary):
    def fail():
        raise RuntimeError(f"no C compiler for {os.environ['TRITON_CACHE_DIR']}")

    triton = mock.Mock(__spec__=mock.Mock())
    triton.runtime.driver.active.get_current_target = fail
    with (
        mock.patch.dict(sys.modules, triton=triton),
        mock.patch.multiple("torch.cuda", is_available=lambda: True, get_device_capability=lambda: (9, 0)),
        mock.patch.object(backends, "_triton_obstacle", backends._triton_obstacle.__wrapped__),
        mock.patch.object(backends._logger, "warning") as warning,
    ):
        assert backends._choose.__wrapped__("cuda", None) == "reference"
    assert f"no C compiler for {temporary}" in warning.call_args.args[0]
