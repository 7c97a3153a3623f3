"""A pytest plugin for runs that have less time than the suite needs: `-p tools.pytest_selection`.

One variant of every test runs before a second of any, so that a run that is cut short has still been everywhere.
"""

import json
import zlib
from collections import Counter
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--variants", type=int, help="run at most this many variants of each test")
    parser.addoption("--gpu-files", action="store_true", help="import only the files that can hold a gpu test")
    parser.addoption("--no-standin", action="store_true", help="skip the tests that need the stand-in GPU")
    parser.addoption("--progress", type=Path, help="append each test's start and outcome to this file, as JSON lines")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.progress and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Progress(config.option.progress))


def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.option.no_standin:
        from tests.support.gpu_standin import extension

        extension.build = lambda: pytest.skip("the stand-in GPU is written for one build of torch")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """The other files import packages that a GPU machine need not have."""
    if not (config.option.gpu_files and collection_path.match("test_*.py")):
        return None
    sources = [collection_path, collection_path.with_name("conftest.py")]
    return None if any(path.exists() and "mark.gpu" in path.read_text() for path in sources) else True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    seen: Counter[str] = Counter()
    turn = {}
    # Shuffled, the same way in every process, because a test's first variant is usually its simplest.
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        test = item.nodeid.partition("[")[0]
        seen[test] += 1
        turn[item] = seen[test]
    most = config.option.variants or len(items)
    config.hook.pytest_deselected(items=[item for item in items if turn[item] > most])
    items[:] = sorted((item for item in items if turn[item] <= most), key=turn.__getitem__)


class _Progress:
    """Under pytest-xdist. Unlike pytest's own reports, the file is there when pytest is killed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def _note(self, test: str, state: str, reason: str = "") -> None:
        with self._path.open("a") as file:
            print(json.dumps([test, state, reason]), file=file)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        for test in ids:
            self._note(test, "not run")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._note(report.nodeid, "failed", report.longreprtext)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._note(report.nodeid, "failed", crash.message if crash else "it hung or crashed")
        elif report.skipped or report.when == "call":
            self._note(report.nodeid, report.outcome)
