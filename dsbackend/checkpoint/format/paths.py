"""What a user may name a checkpoint's place with: a path, or a URL that fsspec knows."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import cast

from dsbackend.checkpoint.format.remote import RemotePath
from dsbackend.errors import CheckpointError

PathLike = str | os.PathLike[str]

_URL = re.compile(r"(?P<protocol>[a-zA-Z][\w+.:-]*)://(?P<host>[^/]*)(?P<path>.*)", re.DOTALL)
_COLLAPSED = re.compile(r"(?P<protocol>[a-z]\w+):/(?!/)")  # `Path("s3://a")` has lost a slash.
_PASSWORD = re.compile(r"[^/]*:(?!\d+/).*@", re.DOTALL)
_WITH_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss")


def as_path(value: PathLike, name: str = "The path") -> Path:
    """A URL gives a `RemotePath`, which stands in for a `Path` throughout this package. `name` is for errors."""
    if isinstance(value, RemotePath):
        return cast(Path, value)
    if not isinstance(value, str | os.PathLike):
        raise CheckpointError(f"{name} must be the path of a directory, but it is {value!r}.")
    text = os.fspath(value)
    if not (url := _URL.fullmatch(_with_both_slashes(text.lstrip()).rstrip())):
        return Path(text)
    protocol, host, path = url["protocol"].lower(), url["host"], url["path"]
    if protocol == "file":
        return Path(path if host == "localhost" else host + path)
    if _PASSWORD.match(host + path) or "?" in text:  # The message must not repeat it.
        raise CheckpointError(
            f"{name} is a URL with a password or a query, which logs would show. Leave that out, and give credentials "
            "through the environment, the provider's files or fsspec's configuration."
        )
    if "::" in protocol or "://" in host + path:
        raise CheckpointError(f"{name} is a chain of URLs, whose cache could give an older save. Name the storage.")
    if not host and protocol in _WITH_BUCKETS:  # The client would take the first folder for the bucket.
        raise CheckpointError(f"{name} is {text!r}, which names no bucket. Write it as {protocol}://bucket/folder.")
    return cast(Path, RemotePath(f"{protocol}://{host}", PurePosixPath("/", path.lstrip("/"))))


def _with_both_slashes(text: str) -> str:
    if not (start := _COLLAPSED.match(text)):
        return text
    from fsspec import available_protocols  # Only URLs should pay for the import.

    is_url = start["protocol"] in (*available_protocols(), *_WITH_BUCKETS) and start["protocol"] != "file"
    return text.replace(":/", "://", 1) if is_url else text


def is_remote(path: object) -> bool:
    return isinstance(path, RemotePath)


def is_visible_file(path: Path) -> bool:
    """Unlike `Path.is_file`, it does not raise on another user's folder."""
    return path.is_file() if is_remote(path) else os.path.isfile(path)
