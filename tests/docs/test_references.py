"""The files, commands and messages that the manual names exist. `make docs` checks its links."""

import ast
import re

import pytest

from tests.docs.pages import PAGES, ROOT, tables

SOURCE_FOLDERS = ["dsbackend", "kernels", "compat", "tests", "benchmarks", "tools", "examples", "docs"]
# The reader's own files, generated folders and a monitor's tag.
OTHER_FILES = {"train.py", "model.py", "predict.py", "Train/Samples/", ".gpu-kit/", ".venvs/"}


def is_in_tree(name, paths):
    """A path may be given by its end, as `zero/bucket.py` is."""
    return any(path.endswith(f"/{name.rstrip('/')}") for path in paths)


@pytest.fixture(scope="module")
def paths():
    found = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    sources = [path for path in found if path.is_file() and "__pycache__" not in path.parts]
    return {str(path) for source in sources for path in (source, *source.parents)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_commands_on_a_page_exist(page, paths):
    text = page.read_text()
    names = set(re.findall(r"`([\w./-]+(?:\.py|\.h|/))`", text)) - OTHER_FILES
    names |= set(re.findall(r"\bexamples/[\w/.]+\w", text))
    modules = re.findall(r"python -m ((?:benchmarks|dsbackend|tests|tools)[\w.]*)", text)
    missing = [name for name in names if not is_in_tree(name, paths)]
    for module in modules:
        path = module.replace(".", "/")
        if not is_in_tree(f"{path}.py", paths) and not is_in_tree(f"{path}/__main__.py", paths):
            missing.append(module)
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    missing += [f"make {name}" for name in re.findall(r"`make ([a-z-]+)", text) if name not in targets]
    assert missing == []


def test_the_readme_and_the_site_list_every_page():
    names = {page.name for page in PAGES} - {"README.md"}
    assert names - set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text())) == set()
    assert names - set(re.findall(r"- ([\w-]+\.md)", (ROOT / "mkdocs.yml").read_text())) == set()


def test_the_messages_in_troubleshooting_are_those_of_the_source():
    sources = [path for folder in ("dsbackend", "kernels", "compat") for path in (ROOT / folder).rglob("*.py")]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = [row[0] for _, *rows in tables("docs/troubleshooting.md") for row in rows]
    fragments = [part for cell in cells for message in re.findall("`(.+?)`", cell) for part in message.split(" ... ")]
    assert len(fragments) > 30
    assert [fragment for fragment in fragments if fragment not in strings] == []
