"""`ds_to_universal`. Every checkpoint loads on any layout already, so a universal one is a copy under the new name."""

import argparse
import tempfile
from pathlib import Path

from dsbackend.checkpoint import background, sources
from dsbackend.checkpoint.format import folder, storage
from dsbackend.checkpoint.format.paths import as_path
from dsbackend.errors import CheckpointError


def parse_arguments() -> argparse.Namespace:
    """Return the command line's arguments for `main`."""
    parser = argparse.ArgumentParser(description="Copy a checkpoint, and point `latest_universal` at the copy.")
    parser.add_argument("--input_folder", required=True, help="the folder of one tag")
    parser.add_argument("--output_folder", required=True, help="the new folder")
    for flag in ("--num_extract_workers", "--num_merge_workers"):
        parser.add_argument(flag, type=int, help="has nothing to tune, because nothing is converted")
    for flag in ("--keep_temp_folder", "--no_strict", "--inject_missing_state"):
        parser.add_argument(flag, action="store_true", help="has nothing to tune, because nothing is converted")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    """Copy a checkpoint, and point the file `latest_universal` beside the copy at it. One process calls it.

    Args:
        args: Has `input_folder`, the folder of one tag, and `output_folder`, which must be new or empty.
    """
    source = as_path(args.input_folder, "input_folder").resolve()
    target = as_path(args.output_folder, "output_folder").resolve()
    background.wait()
    if not sources.holds_checkpoint(source):
        raise CheckpointError(f"{source} holds no checkpoint. Name the folder of one tag, such as global_step100.")
    if source in target.parents or (target.exists() and (target.is_file() or any(target.iterdir()))):
        raise CheckpointError(f"{target} is not empty, or is inside the checkpoint. Name a new folder.")
    storage.make_folder(target.parent)
    with storage.writing(target):
        if storage.can_rewrite(target.parent):
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
                storage.copy_tree(source, copy := Path(scratch, target.name))
                copy.rename(target)
        else:
            storage.copy_tree(source, target)
    with storage.replacing(target.parent / folder.LATEST_UNIVERSAL) as pointer:
        pointer.write_text(target.name, encoding="utf-8")
