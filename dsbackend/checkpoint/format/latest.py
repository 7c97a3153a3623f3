"""The files of a save directory beside its tags: `latest`, which names one of them, and the script.

A new `latest` is written under a hidden name and then renamed. Where there is no rename it is copied, so a kill may
leave `latest` missing or cut short. The hidden file stays until the copy is whole, and a reader falls back on it.
"""

import re
import secrets
from contextlib import suppress
from pathlib import Path

from dsbackend.checkpoint.format import folder, lfs, ranges, storage
from dsbackend.errors import CheckpointError
from dsbackend.log import logger

_NEXT = re.compile(r"\.latest-(?P<number>\d+)-(?P<size>\d+)-[0-9a-f]+\.next")
_SCRIPT = b'''\
#!/usr/bin/env python
"""Writes this checkpoint's weights as one fp32 state dict. Run it with --help. It needs dsbackend."""

from dsbackend.checkpoint.zero_to_fp32 import main

if __name__ == "__main__":
    main()
'''


def read(directory: Path, *names: str) -> str | None:
    """The tag in the first of these files that exists."""
    for name in names:
        path = _current(directory) if name == folder.LATEST else directory / name
        if path.is_file():
            lfs.refuse_pointer(path)
            try:
                tag = ranges.read_bytes(path).decode("utf-8-sig").strip()
            except (OSError, UnicodeError) as error:
                raise CheckpointError(f"Cannot read {path} as UTF-8 text: {error}. Name the tag yourself.") from error
            if not folder.stays_inside(tag):
                raise CheckpointError(f"{path} points to {tag!r}, which is outside its folder. Name the tag yourself.")
            return tag
    return None


def publish(directory: Path, tag: str | None) -> None:
    """Point `latest` at a tag that is committed, unless it is None, and put the script beside it."""
    if tag is not None:
        _point_at(directory, tag)
    if not _holds(script := directory / folder.SCRIPT_NAME, _SCRIPT):
        storage.write(hidden := directory / f".{script.name}.{secrets.token_hex(4)}.partial", _SCRIPT, 0o777)
        _move(hidden, script, 0o777)


def _point_at(directory: Path, tag: str) -> None:
    content = tag.encode()
    earlier = _hidden_files(directory)
    if not earlier and _holds(directory / folder.LATEST, content):
        return
    number = 1 + max((number for number, _, _ in earlier), default=0)
    storage.write(hidden := directory / f".latest-{number}-{len(content)}-{secrets.token_hex(4)}.next", content)
    _move(hidden, directory / folder.LATEST, 0o666)
    storage.delete(path for _, _, path in earlier)


def _move(hidden: Path, path: Path, mode: int) -> None:
    try:
        storage.move(hidden, path, mode)
    except (CheckpointError, OSError) as error:
        # Another job may have published meanwhile, and some mounts allow no deletion. `read` copes with both.
        is_forbidden = isinstance(error.__cause__, PermissionError | FileExistsError)
        if not path.is_file() or (hidden.exists() and not is_forbidden):
            raise
        if is_forbidden:
            logger.warning(f"{path} cannot be replaced, so only dsbackend finds the newest tag. Allow deletion there.")


def _current(directory: Path) -> Path:
    """`latest`, or the hidden file of a save that did not get to replace it."""
    path = directory / folder.LATEST
    for _, size, hidden in sorted(_hidden_files(directory), reverse=True):
        try:
            content, written = ranges.read_bytes(hidden), hidden.stat().st_mtime_ns
        except OSError:
            if hidden.exists():
                raise
            continue  # Its save has just finished.
        if len(content) == size:
            is_newer = path.is_file() and path.stat().st_mtime_ns > written
            return path if is_newer and not content.startswith(path.read_bytes()) else hidden
    return path


def _hidden_files(directory: Path) -> list[tuple[int, int, Path]]:
    """Each with its number, and the size that it has once it is whole."""
    matches = filter(None, (_NEXT.fullmatch(path.name) for path in directory.glob(".latest-*")))
    return [(int(match["number"]), int(match["size"]), directory / match[0]) for match in matches]


def _holds(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == content
    return False
