"""The files that a client saves beside a checkpoint, and that `from_pretrained` reads besides the weights."""

import re
from collections.abc import Iterable
from pathlib import Path

from dsbackend.checkpoint.format import manifest, previous
from dsbackend.checkpoint.format.contents import Checkpoint
from dsbackend.checkpoint.huggingface import weights

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tokenization_*.py"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
)
_MODEL_FILES = (
    *("generation_config.json", "*processor_config.json"),
    *("configuration_*.py", "modeling_*.py", "*processing_*.py"),  # Of a model that brings its own code.
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("args.json", "additional_config.json"),  # ms-swift reads these to load its own output.
)
_STEP_OF_A_RUN = re.compile(r"(checkpoint|step|epoch)[-_]\d+")


def folders_beside(checkpoint: Checkpoint) -> list[Path]:
    """Where the client may have put them, nearest first."""
    path = checkpoint.path.absolute()
    if checkpoint.format in weights.FORMATS:
        folders = [path.parent]
    else:
        tag = (path.parent if checkpoint.format == manifest.FORMAT else path).resolve()
        save_dir = tag.parent.parent if tag.parent.name == previous.NAME else tag.parent
        folders = [save_dir / f"{tag.name}_hf", save_dir]  # OpenRLHF writes the first.
    if _STEP_OF_A_RUN.fullmatch(folders[-1].name):
        folders.append(folders[-1].parent)
    return [folder for folder in folders if folder.is_dir()]


def nearest(folders: Iterable[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def tokenizer_files(folders: Iterable[Path]) -> dict[Path, Path]:
    """They all come from one folder, because the files of two tokenizers do not fit together."""
    return next(filter(None, (files_in(folder, TOKENIZER_FILES) for folder in folders)), {})


def model_files(folders: list[Path]) -> dict[Path, Path]:
    return {name: path for folder in reversed(folders) for name, path in files_in(folder, _MODEL_FILES).items()}


def files_in(folder: Path, patterns: Iterable[str]) -> dict[Path, Path]:
    """Each matching file, and each file of a matching folder, by its path relative to `folder`."""
    matches = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    paths = [path for match in matches for path in (sorted(match.iterdir()) if match.is_dir() else [match])]
    return {path.relative_to(folder): path for path in paths if path.is_file()}
