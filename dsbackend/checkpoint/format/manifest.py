"""`manifest.json`: a `Checkpoint` as JSON. docs/checkpoint-format.md specifies it."""

import gc
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest as checksum

from dsbackend.checkpoint.format import boxes, lfs, ranges, values
from dsbackend.checkpoint.format.contents import (
    BUFFER,
    WEIGHT,
    Array,
    Checkpoint,
    File,
    Piece,
    Record,
    SavedGroup,
    SavedTensor,
    label,
)
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box, Shape

FORMAT = "dsbackend"
VERSION = 2  # The newest.
NAME = "manifest.json"

_START = re.compile(rb'\{"format":"dsbackend","version":\d+,"save":"([0-9a-f]+)",(?:"saved_at":(\d+),)?"layout"')


class Head(NamedTuple):
    save_id: str
    saved_at: int


class _ListedArray(Array):
    """Its pieces are made on first use: a rank of a large job reads few of the arrays."""

    def __init__(self, dtype: str, shape: Shape, rows: list[list[Any]], files: list[File]) -> None:
        self.dtype = dtype
        self.shape = shape
        self._listed = rows
        self._files = files

    @cached_property
    def pieces(self) -> list[Piece]:  # type: ignore[override]
        return [
            Piece(Box(tuple(offsets), tuple(sizes)), self._files[file], offset, piece_checksum)
            for file, offset, offsets, sizes, piece_checksum in self._listed
        ]


@contextmanager
def without_collections() -> Iterator[None]:
    """A large manifest is millions of small objects with no cycles. Collecting while they are made triples the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def dumps(checkpoint: Checkpoint) -> bytes:
    files = sorted(checkpoint.files())
    numbers: dict[File | bytes, int] = {file: number for number, file in enumerate(files)}

    def array_json(array: Array) -> dict[str, Any]:
        rows = [(numbers[piece.source], piece.offset, *piece.box, piece.checksum) for piece in array.pieces]
        return {"dtype": array.dtype, "pieces": rows}

    def shaped_json(array: Array) -> dict[str, Any]:
        return {"shape": array.shape, **array_json(array)}

    def tensor_json(tensor: SavedTensor) -> dict[str, Any]:
        optional = {
            "aliases": tensor.aliases,
            "elementwise": {role: array_json(a) for role, a in tensor.arrays.items() if role not in tensor.unsharded},
            "whole": {role: shaped_json(a) for role, a in tensor.arrays.items() if role in tensor.unsharded},
            "scalar": values.encode(tensor.scalars),
            "record": tensor.record,
        }
        required = {"shape": tensor.shape, "dtype": tensor.dtype, "kind": tensor.kind}
        return required | {key: part for key, part in optional.items() if part}

    content = {
        "format": FORMAT,
        "version": _version_of(checkpoint),
        "save": checkpoint.save_id,
        **({"saved_at": checkpoint.saved_at} if checkpoint.saved_at else {}),
        "layout": checkpoint.layout,
        "job": values.encode(checkpoint.job),
        "groups": [
            {"index": group.index, "settings": values.encode(group.settings), "params": group.params}
            for group in checkpoint.groups
        ],
        "files": [(file.path.name, file.size, file.header_size, file.header_checksum) for file in files],
        "tensors": {name: tensor_json(tensor) for name, tensor in checkpoint.tensors.items()},
        "records": {
            name: {part: shaped_json(array) for part, array in record._asdict().items() if array}
            for name, record in checkpoint.records.items()
        },
    }
    text = _canonical(content)
    return text[:-1] + _ending(checksum(text))


def _version_of(checkpoint: Checkpoint) -> int:
    """The oldest version whose readers would miss nothing."""
    new_keys = {"accumulation", "recorded_buffers", "uneven_buffers"}
    is_extended = checkpoint.has_optimizer_record or checkpoint.job.keys() & new_keys
    return 2 if is_extended else 1


def read_head(path: Path) -> Head:
    """Without parsing all of a large manifest, if it is as it was written."""
    with suppress(OSError), path.open("rb") as stream:
        if start := _START.match(stream.read(128)):
            return Head(start[1].decode(), int(start[2] or 0))
    checkpoint = read(path)
    return Head(checkpoint.save_id, checkpoint.saved_at)


def read(path: Path) -> Checkpoint:
    with ranges.reading(path):
        return loads(ranges.read_bytes(path), path)


@without_collections()
def loads(text: bytes, path: Path) -> Checkpoint:
    """Parse a manifest that lies, or will lie, at `path`."""
    try:
        content = json.loads(text)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise CheckpointError(f"{path} is not the manifest of a dsbackend checkpoint.")
        if content["version"] not in range(1, VERSION + 1):
            raise CheckpointError(
                f"{path} has format version {content['version']}, but this dsbackend reads versions 1 to {VERSION}. "
                "Upgrade dsbackend to read a newer version."
            )
        checkpoint = _parse(content, path)
        expected = content.pop("checksum")
        as_written = text[: -len(_ending(expected))] + b"}"
        is_as_written = text.endswith(_ending(expected)) and checksum(as_written) == expected
        if not is_as_written and checksum(_canonical(content)) != expected:
            raise ValueError("it does not match its checksum")
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        lfs.refuse_pointer(path)
        cause = f"it lacks or misuses {error}" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(f"{path} is damaged or was altered: {cause}. {ranges.RESTORE}") from error
    return checkpoint


def _ending(manifest_checksum: str) -> bytes:
    return f',"checksum":"{manifest_checksum}"}}\n'.encode()


def _canonical(content: dict[str, Any]) -> bytes:
    # The checksum covers this form and not the file's bytes, so a manifest that was only reformatted stays valid.
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def _parse(content: dict[str, Any], path: Path) -> Checkpoint:
    files = []
    for name, size, header_size, header_checksum in content["files"]:
        if name in ("", ".", "..") or any(character in name for character in "/\\\0"):
            raise CheckpointError(f"{path} points to {name!r}, which is outside its folder. Do not trust it.")
        files.append(File(path.parent / name, size, header_size, header_checksum))

    def parse_array(entry: dict[str, Any], shape: Shape) -> Array:
        return _ListedArray(entry["dtype"], tuple(shape), entry["pieces"], files)

    def parse_shaped(entries: dict[str, Any]) -> dict[str, Array]:
        return {key: parse_array(entry, entry["shape"]) for key, entry in entries.items()}

    checkpoint = Checkpoint(path, FORMAT, content["save"], content["layout"], values.decode(content["job"]))
    checkpoint.saved_at = int(content.get("saved_at", 0))
    for name, entry in content["tensors"].items():
        arrays = {role: parse_array(part, entry["shape"]) for role, part in entry.get("elementwise", {}).items()}
        unsharded = parse_shaped(entry.get("whole", {}))
        aliases = entry.get("aliases", [])
        scalars = values.decode(entry.get("scalar", {}))
        checkpoint.tensors[name] = SavedTensor(
            tuple(entry["shape"]), entry["dtype"], entry["kind"], aliases, arrays | unsharded, scalars, set(unsharded)
        )
        checkpoint.tensors[name].record = entry.get("record")
    for group in content["groups"]:
        checkpoint.groups.append(SavedGroup(group["index"], values.decode(group["settings"]), group["params"]))
    checkpoint.records = {name: Record(**parse_shaped(parts)) for name, parts in content["records"].items()}
    return checkpoint


def combine(parts: list[Checkpoint]) -> Checkpoint:
    """Join what several ranks hold into one checkpoint. Of two copies of anything, the earlier part's is kept."""
    first = parts[0]
    full = Checkpoint(first.path, first.format, first.save_id, first.layout, saved_at=first.saved_at)
    uneven: dict[str, None] = {}
    for part in parts:
        recorded = [*full.job.get("recorded_buffers", ()), *part.job.get("recorded_buffers", ())]
        full.job = part.job | full.job | ({"recorded_buffers": list(dict.fromkeys(recorded))} if recorded else {})
        full.records |= {name: record for name, record in part.records.items() if name not in full.records}
        full.unusable_optimizer = full.unusable_optimizer or part.unusable_optimizer
        for name, tensor in part.tensors.items():
            total = full.tensors.setdefault(name, SavedTensor(tensor.shape, tensor.dtype, tensor.kind))
            if total.kind == tensor.kind == BUFFER and total.shape != tensor.shape:
                uneven[name] = None  # The other ranks have theirs in their own records.
            else:
                _add_tensor(total, tensor, name)
    if uneven:
        full.job["uneven_buffers"] = list(uneven)
    full.groups = combine_groups(group for part in parts for group in part.groups)
    for name, tensor in full.tensors.items():
        for role, array in tensor.arrays.items():
            array.pieces = _without_copies(array, label(name, role))
    return full


def _add_tensor(total: SavedTensor, part: SavedTensor, name: str) -> None:
    total.aliases += [alias for alias in part.aliases if alias not in total.aliases]
    total.scalars = part.scalars | total.scalars
    total.unsharded |= part.unsharded
    total.record = total.record or part.record
    for role, array in part.arrays.items():
        known = total.arrays.setdefault(role, Array(array.dtype, array.shape))
        if (known.dtype, known.shape) != (array.dtype, array.shape):
            raise CheckpointError(
                f"Ranks disagree about {label(name, role)}: it is {known.dtype} {list(known.shape)} on one and "
                f"{array.dtype} {list(array.shape)} on another. Give different tensors different names."
            )
        known.pieces += array.pieces
    total.arrays = dict(sorted(total.arrays.items(), key=lambda item: item[0] != WEIGHT))


def combine_groups(groups: Iterable[SavedGroup]) -> list[SavedGroup]:
    # Pipeline stages drop the groups that they have no parameters for, so an index alone does not identify a group.
    found: dict[tuple[int, str], tuple[SavedGroup, dict[str, None]]] = {}
    for group in groups:
        _, params = found.setdefault((group.index, repr(group.settings)), (group, {}))
        params.update(dict.fromkeys(group.params))
    joined = [SavedGroup(group.index, group.settings, list(params)) for group, params in found.values()]
    return sorted(joined, key=lambda group: group.index)


def _without_copies(array: Array, what: str) -> list[Piece]:
    distinct: dict[Box, Piece] = {}
    for piece in array.pieces:
        distinct.setdefault(piece.box, piece)
    full = Box.full(array.shape)
    if sum(box.numel for box in distinct) == full.numel:
        return list(distinct.values())
    # Copies that were cut differently, such as a tied weight on two pipeline stages; or a gap.
    kept = []
    wanted = [full]
    for piece in distinct.values():
        taken, wanted = boxes.take(wanted, piece.box)
        if taken:
            kept.append(piece)
    if wanted:
        raise CheckpointError(f"No rank holds {what} at offset {list(wanted[0].offsets)}, so it would be incomplete.")
    return kept
