"""The README's loop and the tutorial, run from the pages themselves."""

import os
import re
import sys
from pathlib import Path

from tests.docs.pages import code_blocks
from tests.support.commands import run_command
from tests.support.ranks import run_on_ranks


def run_script(text, folder):
    names = {}
    previous = os.getcwd()
    os.chdir(folder)
    try:
        exec(text, names)
    finally:
        os.chdir(previous)
    return names["loss"].item(), names["engine"].global_steps


def test_the_loop_in_the_readme_has_ten_lines_and_learns(tmp_path):
    (script,) = [block.text for block in code_blocks("README.md") if block.language == "python"]
    assert len([line for line in script.splitlines() if line]) == 10
    for loss, steps in run_on_ranks(run_script, script, tmp_path):
        assert loss < 0.1  # The inputs have a variance of 1, which an untrained model scores.
        assert steps == 100
    assert (tmp_path / "checkpoints" / "global_step100" / "manifest.json").exists()


def test_the_tutorial_trains_resumes_and_predicts(tmp_path):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = ""
    for block in code_blocks("docs/tutorial.md"):
        if block.file_name:
            (tmp_path / block.file_name).write_text(block.text)
            continue
        assert block.language == "sh"
        status, printed = run_command(["sh", "-ec", block.text], tmp_path, PATH=search_path)
        assert status == 0, printed
        output += printed

    steps, losses = zip(*re.findall(r"^step (\d+): loss (\S+)$", output, re.MULTILINE), strict=True)
    assert list(map(int, steps)) == list(range(0, 150, 25))  # The second run has not started again.
    assert 2.5 < float(losses[0]) < 3.5
    assert float(losses[2]) < float(losses[1]) < float(losses[0])
    assert re.findall(r"stage 3 in bfloat16 on (\d) rank", output) == ["2", "1"]
    assert output.endswith("7 + 5 = 12\n")
