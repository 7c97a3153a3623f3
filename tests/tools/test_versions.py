"""`make test-versions` runs this on the oldest and the newest torch too."""

import json
import sys

from tests.support.checkout import copy_checkout
from tests.support.commands import run_command


def test_installing_keeps_the_torch_that_is_there(tmp_path):
    copy_checkout(tmp_path)
    # With no index, wanting another torch is an error and not a download.
    options = ["--dry-run", "--no-index", "--no-build-isolation", "--report", "report.json"]
    status, output = run_command([sys.executable, "-m", "pip", "install", *options, "."], tmp_path)
    assert status == 0, output
    planned = json.loads((tmp_path / "report.json").read_text())["install"]
    assert [package["metadata"]["name"] for package in planned] == ["dsbackend"]
