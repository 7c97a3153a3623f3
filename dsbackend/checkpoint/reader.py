"""Reading any box of any array from its pieces, checking each piece as it is read."""

import os
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_64_hexdigest as checksum

from dsbackend.checkpoint import boxes, dtypes
from dsbackend.checkpoint.contents import Array, File, Piece, some
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box

_RESTORE = "Restore it from a copy, or use another checkpoint."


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

    def read(self, array: Array, what: str, box: Box | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """The values of `box` (by default all). `out` must have the array's dtype."""
        box = box or Box.whole(array.shape)
        dtype = dtypes.numpy_dtype(array.dtype)
        out = np.empty(box.sizes, dtype) if out is None else out
        for piece, parts in locate(array, box, what):
            target = boxes.view(out, parts[0], box)
            if parts == [piece.stored or piece.box] and target.flags.c_contiguous:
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
        nbytes = stored.numel * dtypes.itemsize(array.dtype)
        if piece is not self._in_scratch:
            self._in_scratch = None
            if len(self._scratch) < nbytes:
                self._scratch = np.empty(max(nbytes, boxes.MAX_PIECE_BYTES), np.uint8)
            self._fill(self._scratch[:nbytes].data, piece, what)
            self._in_scratch = piece
        values = self._scratch[:nbytes].view(dtypes.numpy_dtype(array.dtype)).reshape(stored.sizes)
        return boxes.view(values, piece.box, stored)

    def check_files(self, files: Iterable[File]) -> None:
        """Check sizes and headers, and name all the files that are missing at once."""
        unchecked = [file for file in dict.fromkeys(files) if file not in self._checked]
        if missing := sorted({str(file.path) for file in unchecked if not file.path.is_file()}):
            raise CheckpointError(
                f"The checkpoint is missing {some(missing)}. If nodes saved to their own disks, copy their files "
                "into one folder. Otherwise restore what is missing, or use another checkpoint."
            )
        for file in unchecked:
            size = file.path.stat().st_size
            if size != file.size:
                cause = "cut short" if size < file.size else "replaced or added to"
                raise CheckpointError(f"{file.path} has {size:,} bytes, not {file.size:,}: it was {cause}. {_RESTORE}")
            if file.header_checksum is not None:
                header = memoryview(bytearray(file.header_size))
                _read_into(header, file, 0)
                if checksum(header) != file.header_checksum:
                    raise CheckpointError(f"{file.path} belongs to another save, or its header was altered. {_RESTORE}")
            if self._check_members:
                check_member(file)
            self._checked.add(file)

    def _fill(self, buffer: memoryview, piece: Piece, what: str) -> None:
        if not isinstance(piece.source, File):
            buffer[:] = memoryview(piece.source)[piece.offset : piece.offset + len(buffer)]
            return
        if piece.source not in self._checked:
            self.check_files([piece.source])
        _read_into(buffer, piece.source, piece.offset)
        if piece.checksum is not None and checksum(buffer) != piece.checksum:
            raise CheckpointError(f"{piece.source.path} is damaged: {what} does not match its checksum. {_RESTORE}")


def check_member(file: File) -> None:
    """Check a storage of a torch.save file against the zip's checksum, which torch.load does not look at."""
    if file.member is None or not file.member.crc32:  # Zero: the writer had checksums turned off.
        return
    if crc32(file, file.member.offset, file.member.size) != file.member.crc32:
        raise CheckpointError(f"{file.path} is damaged: its data does not match its checksum. {_RESTORE}")


def crc32(file: File, offset: int, size: int) -> int:
    buffer, crc = memoryview(bytearray(min(size, 1 << 20))), 0
    for done in range(0, size, 1 << 20):
        _read_into(buffer[: size - done], file, offset + done)
        crc = zlib.crc32(buffer[: size - done], crc)
    return crc


def _read_into(buffer: memoryview, file: File, offset: int) -> None:
    # Not mmap: mapped pages count as resident memory, and a file that shrinks would end the process.
    try:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            while buffer:
                count = os.preadv(descriptor, [buffer], offset)
                if not count:
                    raise CheckpointError(f"{file.path} ends at byte {offset:,}: it was cut short. {_RESTORE}")
                buffer, offset = buffer[count:], offset + count
        finally:
            os.close(descriptor)
    except OSError as error:
        raise CheckpointError(f"Cannot read {file.path}: {error.strerror}.") from error
