"""The pointers that a clone without git-lfs has in place of its large files."""

from pathlib import Path

from dsbackend.errors import CheckpointError

_START = b"version https://git-lfs."


def refuse_pointer(path: Path) -> None:
    """Call it before reporting a file as damaged, because a pointer needs another remedy."""
    try:
        with path.open("rb") as stream:
            is_pointer = stream.read(len(_START)) == _START
    except OSError:
        return
    if is_pointer:
        raise CheckpointError(
            f"{path} is a git-lfs pointer, not the file itself. Run `git lfs pull` in its repository."
        )
