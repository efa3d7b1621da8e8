"""Tokenizers that come as Python code with a SentencePiece model, as those of InternLM2 and InternLM3 do."""

import json

import pytest
import sentencepiece

from tests.text.forms import CORPUS, write_form
from tmcy.text.tokenizer import Tokenizer

CODE = """
from pathlib import Path
from sentencepiece import SentencePieceProcessor
from transformers import PreTrainedTokenizer, PreTrainedTokenizerFast

Path({marker!r}).touch()

class Slow(PreTrainedTokenizer):
    vocab_files_names = {{"vocab_file": "./tokenizer.model"}}
    def __init__(self, vocab_file, **settings):
        self.pieces = SentencePieceProcessor(model_file=vocab_file)
        super().__init__(**settings)
    vocab_size = property(lambda self: len(self.pieces))
    def get_vocab(self):
        return {{self.pieces.id_to_piece(i): i for i in range(self.vocab_size)}} | self.added_tokens_encoder
    def _tokenize(self, text): return self.pieces.encode(text, out_type=str)
    def _convert_token_to_id(self, token): return self.pieces.piece_to_id(token)
    def _convert_id_to_token(self, index): return self.pieces.id_to_piece(index)

class Fast(PreTrainedTokenizerFast):
    vocab_files_names = {{"vocab_file": "./tokenizer.model"}}
"""


@pytest.fixture(params=[("internlm2", "pieces.Fast"), ("internlm3", None)], ids=lambda param: param[0])
def checkpoint(request, tmp_path, monkeypatch):
    """Id 3 is a spare piece of the model, which the settings rename `<|im_start|>`."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model_type, fast_class = request.param
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        user_defined_symbols=["[UNUSED]"],
        add_dummy_prefix=model_type == "internlm3",
        remove_extra_whitespaces=False,
        minloglevel=2,
        normalization_rule_name="identity",
    )
    (tmp_path / "pieces.py").write_text(CODE.format(marker=str(tmp_path / "ran")))
    settings = {
        "auto_map": {"AutoTokenizer": ["pieces.Slow", fast_class]},
        "tokenizer_class": "Slow",
        "added_tokens_decoder": {"3": {"content": "<|im_start|>", "special": True}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    return tmp_path


def test_the_ids_are_those_of_sentencepiece(checkpoint):
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(checkpoint / "tokenizer.model"))
    tokenizer, text = Tokenizer(checkpoint, trust_remote_code=True), "The user asks  12 🦜\n"
    assert tokenizer.encode("<|im_start|>" + text, False) == [3, *pieces.encode(text)]
    assert tokenizer.decode([3, *pieces.encode(text), 9999]) == text
    assert tokenizer.spell([3]) == b"<|im_start|>"


def test_the_code_runs_only_when_trusted(checkpoint):
    with pytest.raises(ValueError, match="trust_remote_code"):
        Tokenizer(checkpoint)
    assert not (checkpoint / "ran").exists()
    Tokenizer(checkpoint, trust_remote_code=True)
    assert (checkpoint / "ran").exists()


def test_a_tokenizer_file_does_not_stand_in_for_the_code_if_it_gives_other_ids(checkpoint, tmp_path_factory):
    (checkpoint / "tokenizer.json").symlink_to(write_form(tmp_path_factory.mktemp("form"), "llama2") / "tokenizer.json")
    with pytest.raises(ValueError, match="trust_remote_code"):
        Tokenizer(checkpoint)
