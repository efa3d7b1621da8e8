"""Loads a checkpoint's tokenizer with transformers, which is not imported until then."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tmcy.core import checks
from tmcy.core.files import read_json, read_text

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SETTINGS_FILES = ("config.json", "special_tokens_map.json", "added_tokens.json")


def load_tokenizer(directory: Path, trust_remote_code: bool) -> Any:
    """The tokenizer that AutoTokenizer gives. Raises ValueError if there is none, or it may not run."""
    settings = _optional_json(directory / "tokenizer_config.json")
    _check_named_tokens(directory, settings)
    own_classes = _own_classes(settings.pop("auto_map", None))
    if own_classes and trust_remote_code:
        # Of a slow and a fast class, the slow one is the reference. A fast one that was written for
        # transformers 4, as InternLM2's was, loads under transformers 5 and gives other ids.
        settings["auto_map"] = {"AutoTokenizer": [own_classes[0], None]}
    elif own_classes and not (directory / "tokenizer.json").is_file():
        raise _needs_trust(directory)
    elif not any((directory / name).is_file() for name in _VOCABULARY_FILES):
        raise ValueError(f"{directory} has no tokenizer.json; without one, use TurboMind, which takes token ids")
    if "chat_template" not in settings:  # processors once kept it in a file of their own
        settings["chat_template"] = _optional_json(directory / "chat_template.json").get("chat_template")

    with TemporaryDirectory() as scratch:
        staged = _stage(directory, Path(scratch) / (directory.name or "model"), settings)
        loaded = _from_pretrained(directory, staged, trust_remote_code)
    loaded.name_or_path = str(directory)
    if own_classes and not trust_remote_code and not _has_declared_ids(loaded, settings):
        raise _needs_trust(directory)
    return loaded


def read_template(path: str | Path) -> str:
    """A file's Jinja text. Jinja drops one final newline, so the one that `read_text` drops is put back."""
    return read_text(path) + "\n"


def _stage(directory: Path, staged: Path, settings: dict[str, Any]) -> Path:
    """A view of the checkpoint with `settings`, in which the files that people edit are plain UTF-8.

    transformers reads no other encoding, and would put a template's byte order mark into every prompt.
    """
    staged.mkdir()
    for path in directory.iterdir():
        if path.name in _SETTINGS_FILES:
            (staged / path.name).write_text(json.dumps(read_json(path)))
        elif path.name == "chat_template.jinja":
            (staged / path.name).write_text(read_template(path), "utf-8")
        elif path.name != "tokenizer_config.json":
            (staged / path.name).symlink_to(path.absolute())
    (staged / "tokenizer_config.json").write_text(json.dumps(settings))
    return staged


def _from_pretrained(directory: Path, staged: Path, trust_remote_code: bool) -> Any:
    logging.getLogger("transformers").addFilter(_is_not_about_pytorch)
    from transformers import AutoTokenizer, PreTrainedConfig
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    model = _optional_json(staged / "config.json")
    try:
        # Only these two fields choose the class. The model's own config class may be code from the checkpoint,
        # and where PyTorch is installed, importing it takes seconds.
        config = PreTrainedConfig()
        config.model_type = model.get("model_type", "")
        usual_class = TOKENIZER_MAPPING_NAMES.get(config.model_type) or "TokenizersBackend"
        config.tokenizer_class = model.get("tokenizer_class") or usual_class.replace("MistralCommon", "Tokenizers")
        return AutoTokenizer.from_pretrained(
            staged, config=config, trust_remote_code=trust_remote_code, mistral_format=False
        )
    except Exception as error:  # whatever the libraries, or the checkpoint's own code, raise
        reason = str(error).replace(str(staged), str(directory))
        if (directory / "tokenizer.json").is_file():
            raise ValueError(f"cannot load {directory / 'tokenizer.json'} with its settings: {reason}") from error
        raise ValueError(
            f"cannot load the tokenizer in {directory}: {reason} "
            "(a tokenizer.model needs `pip install sentencepiece protobuf`)"
        ) from error


def _own_classes(auto_map: Any) -> list[str]:
    """The tokenizer classes that come as code with the checkpoint, the slow one first."""
    named = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    return [name for name in (named if isinstance(named, list) else [named]) if name]


def _has_declared_ids(loaded: Any, settings: dict[str, Any]) -> bool:
    declared = settings.get("added_tokens_decoder", {})
    return all(loaded.convert_tokens_to_ids(token["content"]) == int(number) for number, token in declared.items())


def _check_named_tokens(directory: Path, settings: dict[str, Any]) -> None:
    for name in ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"):
        token = settings.get(name)
        if token is not None and not isinstance(token.get("content") if isinstance(token, dict) else token, str):
            raise ValueError(f"{directory / 'tokenizer_config.json'}: {name} must be text, not {checks.show(token)}")


def _needs_trust(directory: Path) -> ValueError:
    return ValueError(
        f"the tokenizer in {directory} is Python code; "
        "pass trust_remote_code=True (--trust-remote-code) to run it, if you trust its author"
    )


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _is_not_about_pytorch(record: logging.LogRecord) -> bool:
    """transformers says on import that it has no PyTorch, which would read as a fault here."""
    return not str(record.msg).startswith("PyTorch was not found")
