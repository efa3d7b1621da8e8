"""From a model's name to its directory."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.files import indexed_files

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
# Not the copies in other layouts, or a trainer's earlier checkpoints, that some repositories carry.
_WEIGHT_FILES = ["model*.safetensors", "adapter_model.safetensors"]
_WEIGHT_FILES_OF_ANY_NAME = ["*.safetensors"]
# Were one of these missing, nothing would fail, but the answers would change.
_SETTINGS_FILES = ["config*.json", "generation_config.json", "tokenizer_config.json", "*.jinja", "*quant*.json"]
_SETTINGS_FILES += ["modules.json", "*/config.json", "sentence_bert_config.json", "adapter_config.json"]
_OTHER_FORMATS = ["original/*", "onnx/*", "runs/*"]


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    *,
    weights: bool = True,
    code: bool = False,
) -> Path:
    """The directory `model`, or the local copy of the Hugging Face repository of that name.

    Files that are not in the cache yet are downloaded; the weights only if `weights`, and
    the Python files, which a tokenizer may need, only if `code`.
    """
    path = Path(model).expanduser()
    if model != "" and path.is_dir():
        return path.resolve()
    if path.is_file():
        raise CheckpointError(f"{path} is a file; name the directory that holds config.json")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise CheckpointError(f"there is no directory {os.fspath(model)!r}, and that is not a Hugging Face model id")

    patterns = _SMALL_FILES + (_WEIGHT_FILES if weights else []) + (["*.py"] if code else [])
    cache_dir = None if download_dir is None else Path(download_dir).expanduser()
    try:
        snapshot = _fetch(model, revision, cache_dir, patterns)
        if weights and (more := _more_weight_files(snapshot)):
            snapshot = _fetch(model, revision, cache_dir, more)
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        reason = " ".join(str(error).split())
        raise CheckpointError(f"{model!r} is not a directory, and fetching it from the hub failed: {reason}") from error
    return snapshot


def _more_weight_files(snapshot: Path) -> list[str]:
    """Patterns for the weights that have unusual names, such as GLM's mtp.safetensors."""
    with suppress(CheckpointError):  # there is no index, or loading reports its fault
        return [glob.escape(name) for name in indexed_files(snapshot) if not (snapshot / name).exists()]
    has_weights = any(file for pattern in _WEIGHT_FILES for file in snapshot.glob(pattern))
    return [] if has_weights else _WEIGHT_FILES_OF_ANY_NAME


def _fetch(model: str, revision: str | None, cache_dir: Path | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Stays hidden while the cache is only being checked."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1.5})

    download = partial(
        snapshot_download,
        model,
        revision=revision,
        cache_dir=cache_dir,
        ignore_patterns=_OTHER_FORMATS,
        tqdm_class=LateBar,
    )
    try:
        return Path(download(allow_patterns=patterns))
    except LocalEntryNotFoundError:
        # The hub is out of reach, and the cache lacks some file. If it is a vocabulary or weights
        # that we need, their reader will name it.
        return Path(download(allow_patterns=_SETTINGS_FILES))
