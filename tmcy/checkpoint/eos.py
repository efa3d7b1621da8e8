"""The ids that end a text. Checkpoints scatter them over several files, and all of them count."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from tmcy.checkpoint.fields import Fields, read_json


def eos_token_ids(directory: Path, config: Fields, vocab: int) -> tuple[int, ...]:
    """Those of config.json, generation_config.json and the tokenizer that the model can produce."""
    ids = _listed(config) + _listed(_optional(directory / "generation_config.json")) + _of_tokenizer(directory)
    return tuple(sorted({token for token in ids if 0 <= token < vocab}))


def _optional(path: Path) -> Fields:
    return Fields(read_json(path) if path.exists() else {}, str(path))


def _listed(fields: Fields) -> list[int]:
    value = fields.get("eos_token_id", [])
    ids = list(value) if isinstance(value, list | tuple) else [value]
    if any(type(token) is not int for token in ids):
        raise fields.error(f"eos_token_id must be an integer or a list of integers, not {value!r}")
    return ids


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _of_tokenizer(directory: Path) -> list[int]:
    settings = _optional(directory / "tokenizer_config.json")
    eos = _text(settings.get("eos_token") or _optional(directory / "special_tokens_map.json").get("eos_token"))
    if eos is None:
        return []
    added = _optional(directory / "added_tokens.json").values
    ids: dict[str, Any]
    try:
        ids = {_text(token): number for number, token in settings.section("added_tokens_decoder").items()} | {**added}
        if eos not in ids:  # tokenizer.json has megabytes, so it is the last resort
            ids = _vocabulary(directory / "tokenizer.json")
        return [int(ids[eos])] if eos in ids else []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise settings.error(
            f"cannot look eos_token {eos!r} up in added_tokens_decoder or tokenizer.json: {error}"
        ) from None


def _vocabulary(path: Path) -> dict[str, int]:
    if not path.exists():
        return {}
    tokenizer = json.loads(path.read_bytes())
    vocab = tokenizer["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {piece: number for number, (piece, _) in enumerate(vocab)}
    return ids | {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
