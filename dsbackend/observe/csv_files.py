"""A folder with one CSV file for each tag, under DeepSpeed's names as far as those tell the tags apart."""

import csv
import itertools
import json
import re
from contextlib import suppress
from pathlib import Path

# Several tags can give one name, as "a/b" and "a b" do. A resumed run reads here which tag has which file.
_INDEX = ".tags.jsonl"
_MAX_STEM_BYTES = 240  # File systems allow 255 for the whole name.


class CsvFiles:
    """A file is opened for each write, so that a killed job loses nothing and a resumed one appends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}

    def append(self, tag: str, step: int, value: float) -> None:
        if tag not in self._paths:
            self._paths[tag] = self._choose_path(tag)
        with self._paths[tag].open("a", newline="", encoding="utf-8") as file:
            rows = csv.writer(file)
            if file.tell() == 0:
                rows.writerow(_header(tag))
            rows.writerow([step, value])

    def _choose_path(self, tag: str) -> Path:
        stem = re.sub(r"[/\\ \x00-\x1f]", "_", tag).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        owners = self._read_index()
        names = (f"{stem}-{number}.csv" if number > 1 else f"{stem}.csv" for number in itertools.count(1))
        name = next((name for name, owner in owners.items() if owner == tag and Path(name).name == name), None)
        if name is None:
            name = next(name for name in names if self._is_free(name, tag, owners))
            with (self._folder / _INDEX).open("a", encoding="utf-8") as index:
                index.write("\n" + json.dumps([name, tag]))  # A line that a killed job cut short spoils no other.
        return self._folder / name

    def _read_index(self) -> dict[str, str]:
        owners = {}
        with suppress(FileNotFoundError):
            for line in (self._folder / _INDEX).read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    name, tag = json.loads(line)
                    owners[str(name)] = tag
        return owners

    def _is_free(self, name: str, tag: str, owners: dict[str, str]) -> bool:
        """A file that is not in the index, such as DeepSpeed's, goes to the first tag that matches its header."""
        path = self._folder / name
        if name in owners or not path.exists():
            return name not in owners
        if name.casefold() in map(str.casefold, owners):  # Some file systems ignore case.
            return False
        with path.open(newline="", encoding="utf-8", errors="replace") as file:
            return next(csv.reader(file), None) in (None, _header(tag))


def _header(tag: str) -> list[str]:
    text = tag.rpartition("/")[2]
    # Spreadsheets run a cell that starts like a formula.
    return ["step", f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text]
