"""Reading any box of any array from its pieces, checking each piece as it is read."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_64_hexdigest as checksum

from dsbackend.checkpoint.format import boxes, dtypes, lfs
from dsbackend.checkpoint.format.contents import Array, File, Piece, some
from dsbackend.checkpoint.format.paths import is_remote
from dsbackend.checkpoint.format.ranges import RESTORE, RangeReader, check_unchanged
from dsbackend.checkpoint.format.remote import for_each
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box


def locate(array: Array, box: Box, what: str) -> Iterator[tuple[Piece, list[Box]]]:
    """The pieces that make up `box`, each with the parts of the box that it supplies."""
    wanted = [box] if box.numel else []
    for piece in array.near(box):
        taken, wanted = boxes.take(wanted, piece.box)
        if taken:
            yield piece, taken
    if wanted:
        raise CheckpointError(
            f"The checkpoint has no values for {what} at offset {list(wanted[0].offsets)}, so it is incomplete. "
            "Use another checkpoint."
        )


class Reader:
    """Holds one piece's worth of scratch memory, and remembers which files it has checked."""

    def __init__(self, check_members: bool = True) -> None:
        self._check_members = check_members
        self._checked: set[File] = set()
        self._scratch = np.empty(0, np.uint8)
        self._in_scratch: Piece | None = None
        self._cached: dict[Piece, np.ndarray] = {}
        self._files = RangeReader()

    def close(self) -> None:
        """Give back descriptors and cached pieces now, and not when the reader is collected."""
        self._files.close()
        self._cached.clear()

    def check_pieces(self, pieces: list[tuple[Array, Piece, str]], cache_bytes: int) -> None:
        """Verify checksums in the order of the files. Up to `cache_bytes` stay in memory for the reads that follow.

        Files that the kernel caches are left to it: reading them again costs far less than touching new memory.
        """
        pieces = sorted(pieces, key=lambda entry: (str(getattr(entry[1].source, "path", "")), entry[1].offset))
        sizes = [self._checked_size(array, piece, what) for array, piece, what in pieces]
        files = {piece.source for _, piece, _ in pieces if isinstance(piece.source, File)}
        in_kernel = {file for file in files if self._files.is_in_page_cache(file.path)}
        # One block gets huge pages. Those that are never touched cost nothing.
        free = np.empty(min(sum(map(boxes.aligned, sizes)), cache_bytes), np.uint8)
        downloads = []
        for (array, piece, what), nbytes in zip(pieces, sizes, strict=True):
            if nbytes <= len(free) and piece.source not in in_kernel:
                self._cached[piece], free = free[:nbytes], free[boxes.aligned(nbytes) :]
            if is_remote(getattr(piece.source, "path", None)):
                downloads.append((piece, nbytes, what))
            elif piece in self._cached:
                self._fill(self._cached[piece].data, piece, what)
            else:
                self.piece(array, piece, what)

        def download(entry: tuple[Piece, int, str]) -> None:
            piece, nbytes, what = entry
            self._fill((self._cached[piece] if piece in self._cached else np.empty(nbytes, np.uint8)).data, piece, what)

        for_each(download, downloads, in_parallel=True)

    def read(self, array: Array, what: str, box: Box | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """The values of `box` (by default all). `out` must have the array's dtype."""
        box = box or Box.full(array.shape)
        dtype = dtypes.numpy_dtype(array.dtype)
        located = list(locate(array, box, what))
        if out is None:
            for piece, _ in located:  # Only a size that the files can hold is allocated.
                self._checked_size(array, piece, what)
            out = np.empty(box.sizes, dtype)
        for piece, parts in located:
            target = boxes.view(out, parts[0], box)
            if parts == [piece.stored or piece.box] and target.flags.c_contiguous and piece not in self._cached:
                self._fill(dtypes.bytes_of(target), piece, what)
                continue
            values = self.piece(array, piece, what)
            for part in parts:
                out[part.slices(box)] = values[part.slices(piece.box)]
        return out

    def in_order(self, array: Array, what: str) -> Iterator[np.ndarray]:
        """All values in row-major order, as runs that are each valid until the next."""
        pieces = sorted(array.pieces, key=lambda piece: piece.box)
        if not boxes.follow_each_other([piece.box for piece in pieces], array.shape):
            yield self.read(array, what)
            return
        for piece in pieces:
            yield self.piece(array, piece, what)

    def piece(self, array: Array, piece: Piece, what: str) -> np.ndarray:
        """One piece's values, valid until the next call."""
        stored = piece.stored or piece.box
        data = self._cached.get(piece)
        if data is None:
            data = self._through_scratch(piece, self._checked_size(array, piece, what), what)
        return boxes.view(data.view(dtypes.numpy_dtype(array.dtype)).reshape(stored.sizes), piece.box, stored)

    def check_files(self, files: Iterable[File]) -> None:
        """Check sizes and headers, and name all the files that are missing at once."""
        unchecked = [file for file in dict.fromkeys(files) if file not in self._checked]
        paths = list({file.path for file in unchecked})
        at_url = any(map(is_remote, paths))
        found = for_each(lambda path: path.is_file(), paths, at_url)
        if missing := sorted(str(path) for path, is_there in zip(paths, found, strict=True) if not is_there):
            raise CheckpointError(
                f"The checkpoint is missing {some(missing)}. If nodes saved to their own disks, copy their files "
                "into one folder. If another save has just replaced this tag, load again. Otherwise restore what is "
                "missing, or use another checkpoint."
            )
        for_each(self._check_file, unchecked, at_url)

    def _check_file(self, file: File) -> None:
        status = file.path.stat()
        check_unchanged(file.path, file.mtime_ns, status)
        if (size := status.st_size) != file.size:
            lfs.refuse_pointer(file.path)
            cause = "cut short" if size < file.size else "replaced or added to"
            raise CheckpointError(f"{file.path} has {size:,} bytes, not {file.size:,}: it was {cause}. {RESTORE}")
        if file.header_checksum is not None and not self._has_own_header(file):
            raise CheckpointError(f"{file.path} belongs to another save, or its header was altered. {RESTORE}")
        if self._check_members:
            check_member(file)
        self._checked.add(file)

    def _has_own_header(self, file: File) -> bool:
        if not 0 <= file.header_size <= file.size:
            return False
        header = memoryview(bytearray(file.header_size))
        self._files.read_into(header, file.path, 0, file.mtime_ns)
        return checksum(header) == file.header_checksum

    def _checked_size(self, array: Array, piece: Piece, what: str) -> int:
        """The piece's bytes, once it is known that its file has room for them."""
        nbytes = (piece.stored or piece.box).numel * dtypes.itemsize(array.dtype)
        if isinstance(file := piece.source, File):
            if file not in self._checked:
                self.check_files([file])
            if not 0 <= piece.offset <= piece.offset + nbytes <= file.size:
                raise CheckpointError(
                    f"{file.path} has {file.size:,} bytes, so it cannot hold the {nbytes:,} of {what} at byte "
                    f"{piece.offset:,}: the checkpoint is damaged. {RESTORE}"
                )
        return nbytes

    def _through_scratch(self, piece: Piece, nbytes: int, what: str) -> np.ndarray:
        if piece is not self._in_scratch:
            self._in_scratch = None
            if len(self._scratch) < nbytes:
                self._scratch = np.empty(max(nbytes, boxes.MAX_PIECE_BYTES), np.uint8)
            self._fill(self._scratch[:nbytes].data, piece, what)
            self._in_scratch = piece
        return self._scratch[:nbytes]

    def _fill(self, buffer: memoryview, piece: Piece, what: str) -> None:
        if not isinstance(piece.source, File):
            buffer[:] = memoryview(piece.source)[piece.offset : piece.offset + len(buffer)]
            return
        if piece.source not in self._checked:
            self.check_files([piece.source])
        self._files.read_into(buffer, piece.source.path, piece.offset, piece.source.mtime_ns)
        if piece.checksum is not None and checksum(buffer) != piece.checksum:
            raise CheckpointError(f"{piece.source.path} is damaged: {what} does not match its checksum. {RESTORE}")


def check_member(file: File) -> None:
    """Check a storage of a torch.save file against the zip's checksum, which torch.load does not look at."""
    if file.member is None or not file.member.crc32:  # Zero: the writer had checksums turned off.
        return
    if crc32(file, file.member.offset, file.member.size) != file.member.crc32:
        raise CheckpointError(f"{file.path} is damaged: its data does not match its checksum. {RESTORE}")


def crc32(file: File, offset: int, size: int) -> int:
    buffer = memoryview(bytearray(min(size, 1 << 20)))
    files = RangeReader()
    crc = 0
    for done in range(0, size, 1 << 20):
        files.read_into(buffer[: size - done], file.path, offset + done, file.mtime_ns)
        crc = zlib.crc32(buffer[: size - done], crc)
    return crc
