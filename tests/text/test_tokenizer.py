import json
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tmcy.text.tokenizer import Tokenizer

PIECES = ["the", " user", "  ", "\n\n", "12", "isn't", "🦜", "龘", "e\u0301", "ö", "</s>", "<think>", "\0", "▁", "!"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join)


def assert_agrees_with_transformers(directory):
    ours, theirs = Tokenizer(directory), AutoTokenizer.from_pretrained(directory)

    @settings(max_examples=60)
    @given(TEXTS, st.booleans())
    @example("</s>the user\n\n12  345", True)
    def check(text, special):
        ids = theirs.encode(text, add_special_tokens=special)
        assert ours.encode(text, special) == ids
        assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)

    check()


def test_ids_and_text_are_those_of_transformers(any_form):
    assert_agrees_with_transformers(any_form)


def test_a_real_vocabulary_agrees_with_transformers(smollm2):
    assert_agrees_with_transformers(smollm2)
    ours, theirs = Tokenizer(smollm2), AutoTokenizer.from_pretrained(smollm2)
    every = [[token] for token in range(len(theirs))]
    assert [ours.decode(ids, False) for ids in every] == theirs.backend_tokenizer.decode_batch(every, False)


def test_text_that_starts_with_bos_gets_no_second_one(llama3):
    tokenizer = Tokenizer(llama3)
    assert tokenizer.encode("hi").count(1) == 1
    assert tokenizer.encode("<s>hi") == tokenizer.encode("hi")


def test_ids_beyond_the_tokenizer_decode_to_nothing(any_form):
    tokenizer = Tokenizer(any_form)
    assert tokenizer.decode([*tokenizer.encode("hi"), 5000]) == "hi"


def test_a_lone_surrogate_is_refused_by_position(llama3):
    with pytest.raises(ValueError, match="character 2 is a lone surrogate"):
        Tokenizer(llama3).encode("ab\ud800")


def test_loading_and_rendering_import_neither_transformers_nor_torch(llama3):
    script = f"""
import sys
from tmcy.text.chat_template import ChatTemplate, Tokenizer
assert ChatTemplate(Tokenizer({str(llama3)!r})).encode([{{"role": "user", "content": "hi"}}])
print(sorted({{"transformers", "torch"}} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_a_missing_or_damaged_file_is_named(llama3):
    path = llama3 / "tokenizer.json"
    path.write_text(path.read_text()[:500])
    with pytest.raises(ValueError, match="tokenizer.json is not a tokenizer"):
        Tokenizer(llama3)
    path.unlink()
    with pytest.raises(ValueError, match="has no tokenizer.json"):
        Tokenizer(llama3)


LETTER_TOKENIZER = """
from pathlib import Path
from transformers import PreTrainedTokenizer

Path({marker!r}).touch()
PIECES = ["<unk>", "▁", "a", "b", "<0xC3>", "<0xB6>"]

class Letters(PreTrainedTokenizer):
    vocab_size = len(PIECES)
    def get_vocab(self): return {{piece: index for index, piece in enumerate(PIECES)}}
    def _tokenize(self, text): return list(text.replace(" ", "▁"))
    def _convert_token_to_id(self, token): return PIECES.index(token)
    def _convert_id_to_token(self, index): return PIECES[index]
"""


def test_a_checkpoints_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker = tmp_path / "ran"
    (tmp_path / "letters.py").write_text(LETTER_TOKENIZER.format(marker=str(marker)))
    declared = {"auto_map": {"AutoTokenizer": ["letters.Letters", None]}, "unk_token": "<unk>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(declared))
    with pytest.raises(ValueError, match="trust_remote_code"):
        Tokenizer(tmp_path)
    assert not marker.exists()
    tokenizer = Tokenizer(tmp_path, trust_remote_code=True)
    assert tokenizer.encode("a b", False) == [2, 1, 3]
    assert tokenizer.decode([0, 2, 1, 4, 5, 99]) == "a ö"
