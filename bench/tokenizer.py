"""A made-up byte-level BPE as large as a model's vocabulary, for measuring text and grammars offline.

Like a real one it has mostly words, then other scripts, punctuation, numbers and white space.
"""

from __future__ import annotations

import json
import random
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tmcy.models.config import read_config

_EOS = "<|end|>"
_LETTERS = string.ascii_lowercase + "etaoinshr" * 3
_OTHER_SCRIPTS = "".join(map(chr, [*range(0x430, 0x450), *range(0x4E00, 0x5200)]))

# For each kind of token: its weight, its first characters, its other characters and its greatest length.
_KINDS = [
    (75.0, " " * 80 + string.ascii_letters, _LETTERS, 12),
    (18.0, _OTHER_SCRIPTS, _OTHER_SCRIPTS, 3),
    (6.0, " " + string.punctuation, string.punctuation + "\n", 4),
    (0.8, string.digits, string.digits, 3),
    (0.2, " \t\n", "   \t\n", 16),
]


def write_tokenizer(directory: Path) -> None:
    """Add tokenizer files that fit the directory's config.json."""
    config = read_config(directory)
    eos = config.eos_token_ids[0] if config.eos_token_ids else config.shape.vocab - 1
    pieces, merges = _grow(config.shape.vocab - 1)
    pieces.insert(eos, _EOS)
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_EOS])
    tokenizer.save(str(directory / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _EOS,
        "added_tokens_decoder": {eos: {"content": _EOS, "special": True}},
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def _grow(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """`size` pieces and their merges. Each new piece is an older one of its kind and one more character."""
    rng = random.Random(0)
    speller = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelling = {c: speller.pre_tokenize_str(c)[0][0] for kind in _KINDS for c in kind[1] + kind[2]}
    pieces: dict[str, tuple[str, str] | None] = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))

    def join(left: str, right: str) -> bool:
        is_new = left + right not in pieces and len(pieces) < size
        if is_new:
            pieces[left + right] = (left, right)
        return is_new

    for spelt in spelling.values():
        for end in range(1, len(spelt)):
            join(spelt[:end], spelt[end])
    stems = [[(spelling[c], 1) for c in first] for _, first, _, _ in _KINDS]
    while len(pieces) < size:
        for kind in rng.choices(range(len(_KINDS)), [weight for weight, *_ in _KINDS], k=1000):
            _, _, characters, longest = _KINDS[kind]
            (stem, length), ending = rng.choice(stems[kind]), spelling[rng.choice(characters)]
            if join(stem, ending) and length + 1 < longest:
                stems[kind].append((stem + ending, length + 1))
    return list(pieces), [merge for merge in pieces.values() if merge]
