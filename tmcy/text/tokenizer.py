"""A checkpoint's tokenizer: text to ids by transformers, and each id to the bytes that it stands for.

Answers are decoded from those bytes, a token at a time, so streamed text never depends on where the pieces end.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tmcy.checkpoint import locate
from tmcy.text.pretrained import load_tokenizer

_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")
_PROBE_CHARACTERS = 16_384
_TOKENS_PER_CUT = 64  # far more than cutting a text in two adds to its tokens


class PromptTooLong(ValueError):
    """The prompt cannot fit the context."""


class Spellings(dict[int, bytes]):
    """The bytes of each id, worked out when it is first looked up. An id without a token has none."""

    def __init__(self, pretrained: Any, byte_level: bool, known: dict[int, bytes]) -> None:
        super().__init__(known)
        self._pretrained = pretrained
        self._size = pretrained.vocab_size
        self._byte_of: dict[str, bytes] | None = None
        if byte_level:
            from transformers.convert_slow_tokenizer import bytes_to_unicode

            self._byte_of = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}

    def __missing__(self, token: int) -> bytes:
        in_range = token >= 0 and (self._pretrained.is_fast or token < self._size)
        piece = (self._pretrained.convert_ids_to_tokens(int(token)) if in_range else None) or ""
        if isinstance(piece, bytes):  # tokenizers that wrap tiktoken
            spelling = piece
        elif self._byte_of is not None:
            spelling = b"".join(self._byte_of.get(letter) or letter.encode() for letter in piece)
        elif byte := _BYTE_PIECE.fullmatch(piece):
            spelling = bytes.fromhex(byte[1])
        else:
            spelling = piece.replace("▁", " ").encode()
        self[token] = spelling
        return spelling


class Tokenizer:
    """Encodes and decodes for one checkpoint, given by its directory or hub id. Any thread may use it.

    Attributes:
        pretrained: transformers' tokenizer.
        named_tokens: "bos_token", "eos_token" and the like, as text.
        added_ids: The id of each token that is matched whole, by its text.
        special_ids: The same for those among them that `skip_special_tokens` hides.
        spellings: Each id's bytes.
        plain_spellings: The same, with special tokens empty.
        prefixes_space: Encoding puts a space before the text, which decoding should take away.
    """

    def __init__(self, directory: str | os.PathLike[str], trust_remote_code: bool = False) -> None:
        self.directory = locate(directory, weights=False, code=trust_remote_code)
        self.pretrained = pretrained = load_tokenizer(self.directory, trust_remote_code)
        added = pretrained.added_tokens_decoder
        self.added_ids: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self.special_ids: dict[str, int] = {entry.content: token for token, entry in added.items() if entry.special}
        self.named_tokens: dict[str, str] = pretrained.special_tokens_map
        self._byte_level = "Ġ" in str(pretrained.convert_ids_to_tokens(self.encode("a b", False)))  # GPT-2's space
        self.spellings = self.spellings_hiding(())
        self.plain_spellings = self.spellings_hiding(self.special_ids.values())
        self.prefixes_space = not self._byte_level and self.spell(self.encode("a", False)) == b" a"

    @property
    def vocab_size(self) -> int:
        """Without the added tokens, as in transformers."""
        return self.pretrained.vocab_size

    @property
    def bos_token_id(self) -> int | None:
        return self.pretrained.bos_token_id

    @property
    def eos_token_id(self) -> int | None:
        return self.pretrained.eos_token_id

    def get_vocab(self) -> dict[str, int]:
        return self.pretrained.get_vocab()

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        """transformers' `BatchEncoding`."""
        return self.pretrained(text, **options)

    def encode(self, text: str, add_special_tokens: bool = True, *, add_bos: bool = True) -> list[int]:
        """The ids of `text`, with the BOS token if the tokenizer adds one and the text does not start with it.

        A fast tokenizer releases the GIL while it works, so a long prompt does not stall the engine.
        """
        _utf8_length(text)
        bos = self.named_tokens.get("bos_token")
        special = add_special_tokens and not (bos and text.startswith(bos))
        ids = self.pretrained.encode(text, add_special_tokens=special, verbose=False)
        return ids[1:] if special and not add_bos and ids[:1] == [self.bos_token_id] else ids

    def encode_pair(self, first: str, second: str) -> list[int]:
        """The ids of two texts, with whatever the tokenizer puts around and between those of a pair."""
        _utf8_length(first + second)
        return self.pretrained.encode(first, second, verbose=False)

    def check_fits(self, text: str, session_len: int) -> None:
        """Raises PromptTooLong for a text that is far too long, having tokenised little more than would fit.

        A text that passes may still be too long, but is cheap to encode.
        """
        if _utf8_length(text) <= max(2 * session_len, _PROBE_CHARACTERS):
            return
        at_least = 0
        for start in range(0, len(text), _PROBE_CHARACTERS):
            at_least += len(self.encode(text[start : start + _PROBE_CHARACTERS], False)) - _TOKENS_PER_CUT
            if at_least > session_len:
                raise PromptTooLong(f"the input has at least {at_least} tokens, and session_len is {session_len}")

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True, *, offset: int | None = None) -> str:
        """The text of `ids`. With `offset`, what the ids from there on add to the text."""
        listed = list(map(int, ids))[offset:]
        text = self.spell(listed, skip_special_tokens).decode(errors="replace")
        return text.removeprefix(" ") if self.prefixes_space and not offset else text

    def spell(self, ids: Iterable[int], skip_special_tokens: bool = False) -> bytes:
        spellings = self.plain_spellings if skip_special_tokens else self.spellings
        return b"".join([spellings[token] for token in ids])

    def spellings_hiding(self, hidden: Iterable[int]) -> Spellings:
        added = {token: text.encode() for text, token in self.added_ids.items()}
        return Spellings(self.pretrained, self._byte_level, added | dict.fromkeys(hidden, b""))

    def special_tokens_in(self, text: str) -> list[str]:
        return self._special_pattern.findall(text)

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(filter(None, self.special_ids), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _utf8_length(text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None
