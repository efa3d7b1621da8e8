import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

from tmcy.text.grammar import GrammarCompiler, text_without
from tmcy.text.tokenizer import Tokenizer

VOCAB, EOS, TOKENS = 512, 2, 400

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "size": {"type": "integer", "minimum": 3, "maximum": 40}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["cm", "尺"]}},
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "test", "schema": schema}}


@pytest.fixture(scope="module")
def compiler(tiny_chat):
    return GrammarCompiler(tiny_chat.path, VOCAB, [EOS])


@pytest.fixture(scope="module")
def tokenizer(tiny_chat):
    return Tokenizer(tiny_chat.path)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def random_walks(compiler, response_format, count=12, vocab=VOCAB):
    """Draws uniformly among the allowed tokens, for several requests in one batch, until each takes EOS."""
    rng, masks = np.random.default_rng(0), np.zeros((count, -(-vocab // 32)), np.int32)
    matchers, walks = [compiler.matcher(response_format) for _ in range(count)], [[-1] for _ in range(count)]
    while rows := [row for row in reversed(range(count)) if walks[row][-1] != EOS]:
        assert not compiler.advance_and_fill([matchers[r] for r in rows], [walks[r][-1] for r in rows], rows, masks)
        for row in rows:
            walks[row].append(int(rng.choice(allowed(masks[row]))))
    return [walk[1:-1] for walk in walks]


def accepts(compiler, response_format, ids):
    matcher, mask = compiler.matcher(response_format), np.zeros((1, VOCAB // 32), np.int32)
    for previous, token in zip([-1, *ids], [*ids, EOS], strict=True):
        compiler.advance_and_fill([matcher], [previous], [0], mask)
        if token not in allowed(mask[0]):
            return False
    return True


@pytest.mark.parametrize(
    ("response_format", "pattern"),
    [
        ({"type": "regex_schema", "regex_schema": "[0-9]{2,4}/ö?"}, "[0-9]{2,4}/ö?"),
        ({"type": "regex", "regex": "(ab){1,3}"}, "(ab){1,3}"),
        ({"type": "choice", "choice": ['a"b', "🦜", "x|y"]}, r'a"b|🦜|x\|y'),
        ({"type": "grammar", "grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"type": "grammar", "grammar": 'root ::= ("yes" | "no") "."'}, r"(yes|no)\."),
    ],
)
def test_every_walk_through_the_masks_matches(compiler, tokenizer, response_format, pattern):
    texts = {tokenizer.decode(walk) for walk in random_walks(compiler, response_format)}
    assert len(texts) > 1 and all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["dict", "text"])
def test_every_walk_through_a_schema_validates(compiler, tokenizer, schema):
    for walk in random_walks(compiler, schema_format(schema)):
        jsonschema.validate(json.loads(tokenizer.decode(walk)), SCHEMA)


@pytest.mark.parametrize(
    ("text", "valid"), [('{"a": [1,\n    2]}', True), ("[1]", False), ('{"a": 1', False), ("{" + " " * 25 + "}", False)]
)
def test_a_json_object_is_any_object_with_bounded_white_space(compiler, tokenizer, text, valid):
    assert accepts(compiler, {"type": "json_object"}, tokenizer.encode(text)) == valid


def test_a_banned_word_cannot_be_spelt_with_other_tokens(compiler, tokenizer):
    without = text_without(["the", "a.🦜"], added_ids=[1])
    letter_by_letter = [token for letter in "so then" for token in tokenizer.encode(letter)]
    assert not accepts(compiler, without, letter_by_letter)
    for text, valid in [("another", False), ("a.🦜", False), ("ab🦜 th e\n<|im_start|>The", True), ("", True)]:
        assert accepts(compiler, without, tokenizer.encode(text)) == valid


@pytest.mark.parametrize("vocab", [VOCAB, 1003, 320])
def test_masks_fit_a_vocabulary_larger_or_smaller_than_the_tokenizers(tiny_chat, vocab):
    walks = random_walks(
        GrammarCompiler(tiny_chat.path, vocab, [EOS]), {"type": "regex", "regex": ".{30}"}, vocab=vocab
    )
    assert 256 < max(map(max, walks)) < min(vocab, TOKENS)


@pytest.mark.parametrize(
    ("response_format", "complaint"),
    [
        ({"type": "regex", "regex": "(ab"}, "unclosed group"),
        (schema_format({"$ref": "#/$defs/gone"}), "gone"),
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format("{"), "not valid"),
        ({"type": "json_schema", "json_schema": SCHEMA}, "under 'schema'"),
        ({"type": "json_object", "json_schema": {"schema": SCHEMA}}, "no effect"),
        ({"type": "choice", "choice": []}, "list of strings"),
        ({"type": "grammar", "grammar": "start: missing"}, "missing"),
        ({"type": "regex"}, "must be a string"),
        ({"type": "yaml"}, "must be one of"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_reason(compiler, response_format, complaint):
    with pytest.raises(ValueError, match=complaint):
        compiler.matcher(response_format)


def test_free_text_needs_no_tokenizer_and_a_grammar_does(tiny):
    compiler = GrammarCompiler(tiny.path, VOCAB, [EOS])
    assert compiler.matcher({"type": "text"}) is None
    with pytest.raises(ValueError, match="tokenizer.json does not exist"):
        compiler.matcher({"type": "json_object"})


def test_a_forbidden_token_fails_only_its_own_matcher(compiler, tokenizer):
    matchers, masks = [compiler.matcher({"type": "regex", "regex": "ab"}) for _ in "12"], np.zeros((2, 16), np.int32)
    failures = compiler.advance_and_fill(matchers, tokenizer.encode("a") + tokenizer.encode("z"), [0, 1], masks)
    assert list(failures) == [1]
    assert allowed(masks[0]).tolist() == tokenizer.encode("b")


def test_threads_that_want_one_grammar_compile_it_once(tiny_chat, monkeypatch):
    compiler, compiled = GrammarCompiler(tiny_chat.path, VOCAB, [EOS]), []
    compile_grammar = compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda source: compiled.append(source) or compile_grammar(source))
    with ThreadPoolExecutor(8) as pool:
        matchers = list(pool.map(compiler.matcher, [schema_format(SCHEMA)] * 32))
    assert len(compiled) == 1 and len(set(map(id, matchers))) == 32
