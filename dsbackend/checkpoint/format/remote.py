"""Files at a URL, through fsspec.

fsspec's own `exists` and `isfile` answer False when the network is down, its listings are cached, and its errors may
quote a request. A checkpoint can afford none of that, so every call goes through `RemotePath`.
"""

import errno
import fnmatch
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

from dsbackend.checkpoint.format.retries import retrying
from dsbackend.errors import CheckpointError

T = TypeVar("T")
Item = TypeVar("Item")

_PART_BYTES, _MAX_PARTS = 32 << 20, 9000  # S3 takes 10,000 parts.
_REQUESTS_IN_FLIGHT = 8  # One connection to an object store gives a fraction of the link's speed.
# s3fs reports these as lasting errors, although they mean that an upload was damaged or lost on its way.
_PASSING_CODES = {"BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "NoSuchUpload"}
_LASTING = {errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EISDIR, errno.ENOTDIR}
_SECRET_NAME = re.compile("key|secret|token|password|credential|connection_string", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"(?<=header value ).*|(?<=Credential=)\S+|(?<=Signature=)\S+|(?<=\?)\w[\w-]*=\S+|(?<=://)[^/\s]*:[^/\s]*(?=@)"
)


class RemoteError(CheckpointError, OSError):
    """It has the errno that a file system would give. That is EIO if another try may succeed."""

    def __init__(self, code: int, cause: str, url: str) -> None:
        super().__init__(f"Cannot access {url}: {cause}.")
        self.errno, self.strerror, self.filename = code, cause, url

    def __str__(self) -> str:
        return self.args[0]


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True, order=True)
class RemotePath:
    """The part of `pathlib.Path` that checkpoints use. It is no `os.PathLike`, so it never names a local file."""

    anchor: str  # Such as s3://bucket.
    path: PurePosixPath  # Absolute.

    def __str__(self) -> str:
        return f"{self.anchor}{self.path}"

    def __truediv__(self, other: str | PurePath) -> "RemotePath":
        return replace(self, path=self.path / other)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def parent(self) -> "RemotePath":
        return replace(self, path=self.path.parent)

    @property
    def parents(self) -> list["RemotePath"]:
        return [replace(self, path=parent) for parent in self.path.parents]

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def relative_to(self, other: "RemotePath") -> Path:
        return Path(self.path.relative_to(other.path))

    def resolve(self) -> "RemotePath":
        return self

    absolute = expanduser = resolve

    # Looking

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_symlink(self) -> bool:
        return self._kind() == "link"

    def stat(self) -> Status:
        def modified(fs: Any, key: str) -> int:
            with suppress(NotImplementedError):
                return round(fs.modified(key).timestamp() * 1e9)
            return 0

        return Status(self._size(), self._call(modified))

    def is_on_object_store(self) -> bool:
        """There a file appears whole or not at all, and no folders exist. Its client is an asynchronous one."""
        return bool(self._locate()[0].async_impl)

    def iterdir(self) -> Iterator["RemotePath"]:
        """A folder that does not exist is empty, because an object store does not tell the two apart."""

        def names(fs: Any, key: str) -> set[str]:
            entries = (entry.rstrip("/") for entry in fs.ls(key, detail=False))
            return {entry.rpartition("/")[2] for entry in entries if entry != key.rstrip("/")}

        return (self / name for name in sorted(self._call_if_there(names) or ()) if name not in ("", ".", ".."))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, slash, rest = pattern.partition("/")
        for entry in self.iterdir():
            if fnmatch.fnmatchcase(entry.name, first):
                if rest:
                    yield from entry.glob(rest)
                elif not slash or entry.is_dir():
                    yield entry

    def _size(self) -> int:
        return self._call(lambda fs, key: fs.size(key))

    def _kind(self) -> str | None:
        return self._call_if_there(lambda fs, key: fs.info(key)["type"])

    # Reading

    def read_bytes(self) -> bytes:
        return self._call(lambda fs, key: fs.cat_file(key))

    def read_range(self, start: int, stop: int) -> bytes:
        """One request for exactly these bytes. Several threads may call it at once."""
        return self._call(lambda fs, key: fs.cat_file(key, start=start, end=stop)) if start < stop else b""

    def open(self, mode: str) -> IO[bytes]:
        assert mode == "rb"
        return io.BufferedReader(_RangeStream(self, self._size()))

    # Writing

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        if not self.is_on_object_store():  # Its client would create a bucket.
            self._call(lambda fs, key: fs.makedirs(key, exist_ok=exist_ok))

    def rmdir(self) -> None:
        if not self.is_on_object_store():
            self._call(lambda fs, key: fs.rmdir(key))

    def unlink(self) -> None:
        self._call(lambda fs, key: fs.rm_file(key))

    @contextmanager
    def uploading(self, nbytes: int) -> Iterator[Callable[[memoryview], object]]:
        """Give a function that appends. It holds one part in memory, and aborts the upload if the block raises."""
        if "?" in str(self.path):
            raise RemoteError(errno.EINVAL, "a client may take what follows '?' for a version", str(self))
        fs, key = self._locate()
        stream = self._once(lambda: fs.open(key, "wb", block_size=max(_PART_BYTES, nbytes // _MAX_PARTS)))
        try:
            yield lambda data: self._once(partial(stream.write, data))
            self._once(stream.close)
        except BaseException:
            with suppress(Exception):
                stream.discard()
            with suppress(AttributeError):
                stream.closed = True  # Or else collecting it would complete the upload.
            if not fs.async_impl:  # What was written so far is a file already.
                with suppress(Exception):
                    stream.close()
                    fs.rm_file(key)
            raise

    # Calling fsspec

    def _locate(self) -> tuple[Any, str]:
        def locate() -> tuple[Any, str]:
            from fsspec.core import url_to_fs  # torch depends on fsspec, but only URLs should pay for the import.

            # It is not given the path, where it would take "::" for a chain of URLs.
            fs, root = url_to_fs(f"{self.anchor}/")
            return fs, f"{root.rstrip('/')}{self.path}"

        return self._once(locate)

    def _call(self, operation: Callable[[Any, str], T]) -> T:
        def attempt() -> T:
            fs, key = self._locate()
            fs.invalidate_cache()  # Other ranks and jobs write here too.
            return self._once(lambda: operation(fs, key))

        return retrying(attempt, self)

    def _call_if_there(self, operation: Callable[[Any, str], T]) -> T | None:
        try:
            return self._call(operation)
        except RemoteError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                return None
            raise

    def _once(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except Exception as error:  # Each client has its own kinds.
            failure = RemoteError(_errno_of(error), _without_secrets(self._cause(error)), str(self))
        raise failure  # Out here it has no context, whose text a traceback would show.

    def _cause(self, error: Exception) -> str:
        if isinstance(error, ImportError) and self.anchor.startswith("s3"):
            return "s3fs is not installed. Run `pip install 'dsbackend[s3]'`"
        if isinstance(error, FileNotFoundError) and not _is_missing_bucket(error):
            return os.strerror(errno.ENOENT)
        return str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__


def for_each(request: Callable[[Item], T], items: Iterable[Item], in_parallel: bool) -> list[T]:
    """Make a request for each item. Once one has failed, no more are begun."""
    with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
        return list(pool.map(request, items) if in_parallel else map(request, items))


class _RangeStream(io.RawIOBase):
    def __init__(self, path: RemotePath, size: int) -> None:
        self._path = path
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._path.read_range(self._position, min(self._position + len(buffer), self._size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _is_missing_bucket(error: Exception) -> bool:
    return bool(re.search("(bucket|container) does not exist", str(error)))


def _errno_of(error: Exception) -> int:
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict) and response.get("Error", {}).get("Code") in _PASSING_CODES:
        return errno.EIO
    if _is_missing_bucket(error):  # It must not pass for a folder that the first save will create.
        return errno.ENODEV
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return errno.EACCES
    if isinstance(error, OSError) and error.errno in _LASTING:
        return error.errno
    is_misuse = isinstance(error, ValueError | TypeError | ImportError | NotImplementedError)
    return errno.EINVAL if is_misuse or "Validation" in type(error).__name__ else errno.EIO


def _without_secrets(text: str) -> str:
    from fsspec.config import conf

    for name, value in _settings({"": dict(os.environ), **conf}):
        if _SECRET_NAME.search(name) and len(secret := value.strip()) >= 8:
            text = text.replace(secret, "***")
    return _SECRET_TEXT.sub("***", text)


def _settings(tree: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        yield from _settings(value) if isinstance(value, dict) else [(name, str(value))]
