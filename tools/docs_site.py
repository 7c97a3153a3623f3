"""Prepares the manual for `make docs`: `python -m tools.docs_site` gathers its pages into one folder."""

import shutil
from typing import Any

import griffe

from dsbackend import _EXPORTS
from tools.environment import ROOT

PAGES = ROOT / "out" / "docs"  # The `docs_dir` of mkdocs.yml.
OUTER_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def gather_pages() -> None:
    """Links are written to work in the repository, where two of the pages lie outside docs/."""
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    for source, name in OUTER_PAGES.items():
        shutil.copy(ROOT / source, PAGES / name)
    for page in PAGES.glob("*.md"):
        text = page.read_text().replace("](docs/", "](")
        for source, name in OUTER_PAGES.items():
            text = text.replace(f"](../{source}", f"]({name}").replace(f"]({source}", f"]({name}")
        page.write_text(text)


class LazyExports(griffe.Extension):
    """The API reference reads the source without running it, so it would miss what `__getattr__` provides."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name != "dsbackend":
            return
        for name, target in _EXPORTS.items():
            if name not in pkg.members:
                pkg.set_member(name, griffe.Alias(name, f"dsbackend.{target.replace(':', '.')}"))


if __name__ == "__main__":
    gather_pages()
