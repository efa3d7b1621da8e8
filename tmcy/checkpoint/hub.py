"""From a model's name to its directory."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from tmcy.checkpoint.fields import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_WEIGHT_FILES = ["model*.safetensors"]  # not the copies in other layouts that some repositories carry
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

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Stays hidden while the cache is only being checked."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1.5})

    try:
        snapshot = snapshot_download(
            model,
            revision=revision,
            cache_dir=None if download_dir is None else Path(download_dir).expanduser(),
            allow_patterns=_SMALL_FILES + (_WEIGHT_FILES if weights else []) + (["*.py"] if code else []),
            ignore_patterns=_OTHER_FORMATS,
            tqdm_class=LateBar,
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        reason = " ".join(str(error).split())
        raise CheckpointError(f"{model!r} is not a directory, and fetching it from the hub failed: {reason}") from error
    return Path(snapshot)
