"""A checkpoint's tokenizer: text to ids, and each id to the bytes it stands for.

The ids are those of transformers' AutoTokenizer. Importing that takes seconds, so where there is a
tokenizer.json it is read with the `tokenizers` library alone.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tmcy.core.files import read_json

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Vocabulary:
    """What `Tokenizer` needs of a tokenizer library.

    Attributes:
        encode: (text, add_special_tokens) to ids.
        piece: An id's spelling in the vocabulary, or None where there is none.
        added: The tokens that are matched whole and spelt literally, by id.
        special: The ids among those that `skip_special_tokens` hides.
        byte_level: Pieces spell bytes as GPT-2's do. Otherwise they are SentencePiece's.
    """

    encode: Callable[[str, bool], list[int]]
    piece: Callable[[int], str | None]
    added: Mapping[int, str]
    special: frozenset[int]
    byte_level: bool


class Spellings(dict[int, bytes]):
    """The bytes of each id, worked out when it is first looked up. An id without a token has none."""

    def __init__(self, vocabulary: Vocabulary, hidden: Iterable[int] = ()) -> None:
        super().__init__({token: text.encode() for token, text in vocabulary.added.items()})
        self.update(dict.fromkeys(hidden, b""))
        self._vocabulary = vocabulary

    def __missing__(self, token: int) -> bytes:
        piece = self._vocabulary.piece(token) or ""
        if self._vocabulary.byte_level:
            spelling = b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in piece)
        elif byte := _BYTE_PIECE.fullmatch(piece):
            spelling = bytes.fromhex(byte[1])
        else:
            spelling = piece.replace("▁", " ").encode()
        self[token] = spelling
        return spelling


class Tokenizer:
    """Encodes and decodes for one checkpoint. Any thread may use it.

    Attributes:
        settings: tokenizer_config.json.
        named_tokens: "bos_token", "eos_token" and the like, as text.
        added_ids: The id of each token that is matched whole, by its text.
        spellings: Each id's bytes.
        plain_spellings: The same, with special tokens empty.
        prefixes_space: Encoding puts a space before the text, which decoding should take away.
    """

    def __init__(self, directory: str | os.PathLike[str], trust_remote_code: bool = False) -> None:
        self.directory = Path(directory)
        self.settings = _read_settings(self.directory)
        self.named_tokens = {name: _content(self.settings[name]) for name in _NAMED_TOKENS if self.settings.get(name)}
        wants_own_code = trust_remote_code and "auto_map" in self.settings
        if (self.directory / "tokenizer.json").is_file() and not wants_own_code:
            vocabulary = _from_tokenizers(_read_tokenizer_file(self.directory, self.settings))
        else:
            vocabulary = _from_transformers(self.directory, self.settings, trust_remote_code)
        self._encode = vocabulary.encode
        self.added_ids = {text: token for token, text in vocabulary.added.items()}
        self.spellings = Spellings(vocabulary)
        self.plain_spellings = Spellings(vocabulary, hidden=vocabulary.special)
        self.prefixes_space = not vocabulary.byte_level and self.spell(self.encode("a", False)) == b" a"

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, with the BOS token if the tokenizer adds one and the text does not start with it."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None
        bos = self.named_tokens.get("bos_token")
        return self._encode(text, add_special_tokens and not (bos and text.startswith(bos)))

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        text = self.spell(ids, skip_special_tokens).decode(errors="replace")
        return text.removeprefix(" ") if self.prefixes_space else text

    def spell(self, ids: Iterable[int], skip_special_tokens: bool = False) -> bytes:
        spellings = self.plain_spellings if skip_special_tokens else self.spellings
        return b"".join([spellings[token] for token in ids])


def _gpt2_alphabet() -> dict[str, bytes]:
    """Printable bytes stand for themselves. The others take the code points from 256 up, in order."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    return alphabet | {chr(256 + rank): bytes([byte]) for rank, byte in enumerate(others)}


_BYTE_OF = _gpt2_alphabet()


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _read_settings(directory: Path) -> dict[str, Any]:
    def optional(name: str) -> dict[str, Any]:
        return read_json(directory / name) if (directory / name).is_file() else {}

    settings = optional("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # older checkpoints keep their special tokens apart
        settings |= optional("special_tokens_map.json")
    return settings | {"model_type": optional("config.json").get("model_type")}


def _read_tokenizer_file(directory: Path, settings: Mapping[str, Any]) -> Any:
    import tokenizers

    path = directory / "tokenizer.json"
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer: {error}") from None
    backend.no_padding()
    backend.no_truncation()
    _split_as_transformers(backend, settings)

    # The settings may declare tokens that the file lacks.
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0])):
        if token["content"] not in known:
            backend.add_tokens([tokenizers.AddedToken(**token)])
            known.add(token["content"])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [settings[name] for name in _NAMED_TOKENS if settings.get(name)]
    listed = map(_content, [*named, *(extra.values() if isinstance(extra, dict) else extra)])
    backend.add_special_tokens([text for text in listed if text not in known])
    return backend


def _split_as_transformers(backend: Any, settings: Mapping[str, Any]) -> None:
    """For three classes of tokenizer, transformers splits text by its own rule, whatever the file says."""
    from tokenizers import Regex, normalizers, pre_tokenizers

    family = str(settings.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = settings.get("add_prefix_space")
    if "auto_map" in settings or settings["model_type"] in ("mistral", "mixtral", "internlm2", "internlm3"):
        return
    if family == "Qwen2Tokenizer" or settings["model_type"] == "qwen2":
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_QWEN_WORDS), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False),
            ]
        )
    elif family == "GPT2Tokenizer":
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif family == "LlamaTokenizer" and not _is_byte_level(backend):
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _is_byte_level(backend: Any) -> bool:
    return backend.decoder is not None and backend.decoder.decode(["a", "Ġ", "b"]) == "a b"


def _from_tokenizers(backend: Any) -> Vocabulary:
    def encode(text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL, so a long prompt does not stall the engine.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    return _vocabulary(encode, backend.id_to_token, backend.get_added_tokens_decoder(), _is_byte_level(backend))


def _from_transformers(directory: Path, settings: Mapping[str, Any], trust_remote_code: bool) -> Vocabulary:
    if "auto_map" in settings and not trust_remote_code:
        raise ValueError(
            f"the tokenizer in {directory} is Python code; "
            "pass trust_remote_code=True (--trust-remote-code) to run it, if you trust its author"
        )
    if "auto_map" not in settings and not any(
        (directory / name).is_file() for name in ("tokenizer.model", "vocab.json")
    ):
        raise ValueError(f"{directory} has no tokenizer.json; without one, use TurboMind, which takes token ids")

    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code)
    except Exception as error:  # whatever the checkpoint's own code raises
        raise ValueError(
            f"cannot load the tokenizer in {directory}: {error} "
            "(a tokenizer.model needs `pip install sentencepiece protobuf`)"
        ) from error
    if backend := getattr(loaded, "backend_tokenizer", None):
        return _from_tokenizers(backend)
    size = len(loaded)
    return _vocabulary(
        lambda text, add_special_tokens: loaded.encode(text, add_special_tokens=add_special_tokens),
        lambda token: loaded.convert_ids_to_tokens(token) if token < size else None,
        loaded.added_tokens_decoder,
        byte_level=False,
    )


def _vocabulary(
    encode: Callable[[str, bool], list[int]],
    piece: Callable[[int], str | None],
    added: Mapping[int, Any],
    byte_level: bool,
) -> Vocabulary:
    special = frozenset(token for token, entry in added.items() if entry.special)
    return Vocabulary(encode, piece, {token: entry.content for token, entry in added.items()}, special, byte_level)
