"""Reads the manual's pages, so that tests run what the reader sees."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class CodeBlock(NamedTuple):
    language: str
    file_name: str  # Empty unless the block has a title.
    text: str


def code_blocks(page):
    pattern = r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$'
    return [CodeBlock(*match) for match in re.findall(pattern, (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)]


def tables(page):
    """Each table as a list of rows of cells, headings first. A link gives its text."""
    text = re.sub(r"\[(.+?)\]\(.+?\)", r"\1", (ROOT / page).read_text())
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        headings, _, *rows = table.splitlines()
        yield [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in (headings, *rows)]
