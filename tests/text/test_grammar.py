import json
import random
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from tests.text import extreme_grammars
from tmcy.text.grammar import GrammarCompiler, text_without
from tmcy.text.tokenizer import Tokenizer

VOCAB, EOS, TOKENS = 512, 2, 400
REPEATS = {"type": "regex", "regex": "a+"}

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
    monkeypatch.setattr(compiler, "_compile", lambda *source: compiled.append(source) or compile_grammar(*source))
    with ThreadPoolExecutor(8) as pool:
        matchers = list(pool.map(compiler.matcher, [schema_format(SCHEMA)] * 32))
    assert len(compiled) == 1 and len(set(map(id, matchers))) == 32


def test_no_grammar_of_an_extreme_shape_ends_the_process(tiny_chat):
    command = [sys.executable, "-m", extreme_grammars.__name__, tiny_chat.path, VOCAB, EOS, 0, 4000]
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stdout[-300:] + run.stderr
    outcomes = [json.loads(line) for line in run.stdout.splitlines()]
    assert len(outcomes) == 2 * len(extreme_grammars.SHAPES)
    refused_when_small = {name for name, size, outcome in outcomes if size == 3 and outcome != "answered"}
    assert refused_when_small == {"deep negation", "cycle of refs", "cycle of allOf", "cycle of terminals"}


@pytest.mark.parametrize(
    ("shape", "size", "complaint"),
    [
        ("chain of refs", 1500, "too deep"),
        ("chain of rules", 5000, "too deep"),
        ("deep schema", 5000, "nested too deeply"),
        ("long literal", 2**21, "the limit is 4,194,304"),
        ("long optional regex", 30_000, "the limit is 5,000"),
        ("long optional pattern", 30_000, "the limit is 5,000"),
        ("doubling terminals", 30_000, "more than 40,000 nodes"),
    ],
)
def test_a_grammar_past_a_limit_is_refused_and_the_next_one_compiles(compiler, tokenizer, shape, size, complaint):
    with pytest.raises(ValueError, match=complaint):
        compiler.submit(extreme_grammars.SHAPES[shape](size)).result()
    assert accepts(compiler, {"type": "choice", "choice": [shape]}, tokenizer.encode(shape))


@pytest.mark.parametrize("as_enum", [False, True])
def test_fifty_thousand_choices_work(compiler, tokenizer, as_enum):
    rng = random.Random(0)
    choices = ["".join(rng.choices("abcdefghij ", k=rng.randint(4, 30))) for _ in range(50_000)]
    response_format = schema_format({"enum": choices}) if as_enum else {"type": "choice", "choice": choices}
    for walk in random_walks(compiler, response_format, count=4):
        assert (json.loads if as_enum else str)(tokenizer.decode(walk)) in choices


def test_cached_and_small_grammars_do_not_wait_for_a_large_one(tiny_chat, monkeypatch):
    compiler, release = GrammarCompiler(tiny_chat.path, VOCAB, [EOS]), threading.Event()
    compiler.matcher({"type": "json_object"})
    compile_grammar = compiler._compile
    monkeypatch.setattr(
        compiler, "_compile", lambda text, kind: (kind != "choice" or release.wait()) and compile_grammar(text, kind)
    )
    large = [compiler.submit({"type": "choice", "choice": [letter * 70_000]}) for letter in "abcde"]
    assert compiler.submit({"type": "json_object"}).done()
    assert compiler.submit({"type": "regex", "regex": "a+"}).result() and not any(future.done() for future in large)
    compiler.close()
    release.set()
    assert all("closed" in str(future.exception()) for future in large)


@pytest.mark.parametrize("ending", ["", "compiler.close()"])
def test_a_process_exits_only_once_llguidance_has_returned(tiny_chat, ending):
    """A call that returns during the interpreter's shutdown is a segmentation fault."""
    script = f"""if True:
        import threading, time, weakref
        weakref.finalize(weakref, int)  # as another library may have done
        from tmcy.text.grammar import GrammarCompiler, compiler as module, threads
        threads._FINISH_SECONDS, begun, compile_grammar = 120, threading.Event(), module.compile_grammar

        def slowly(*arguments):
            begun.set()
            time.sleep(0.5)
            matcher = compile_grammar(*arguments)
            print("returned", flush=True)
            return matcher

        module.compile_grammar = slowly
        compiler = GrammarCompiler({str(tiny_chat.path)!r}, {VOCAB}, [{EOS}])
        waiting = [compiler.submit(dict(type="regex", regex=f"a{{count}}")) for count in range(100)]
        begun.wait()
        {ending}
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stderr) == (0, "")
    assert 0 < result.stdout.count("returned") < 100  # and those that had not begun are dropped


class Held:
    """Makes the masks of one grammar wait until they are released."""

    def __init__(self, compiler, monkeypatch, matcher):
        self.release, filler = threading.Event(), compiler._load().filler
        compute = filler._compute

        def held(executor, matchers, tokens):
            if any(other.grammar is matcher.grammar for other in matchers):
                self.release.wait()
            return compute(executor, matchers, tokens)

        monkeypatch.setattr(filler, "_compute", held)


def test_a_late_mask_delays_only_its_own_request(compiler, tokenizer, monkeypatch):
    slow, quick = compiler.matcher({"type": "grammar", "grammar": 'start: "ab"'}), compiler.matcher(REPEATS)
    held, masks, [a], [b] = Held(compiler, monkeypatch, slow), np.zeros((3, 16), np.int32), *map(tokenizer.encode, "ab")
    assert compiler.fill_masks([slow, quick], [a, -1], [2, 0], masks, timeout=0.5) == ({}, {0})
    assert compiler.fill_masks([slow, quick], [-1, a], [2, 0], masks, timeout=1e6) == ({}, {0})  # does not wait
    held.release.set()
    slow.pending[0].result()
    assert a in allowed(masks[0]) and not masks[1:].any()
    assert compiler.fill_masks([quick, slow], [a, -1], [0, 1], masks, timeout=1e6) == ({}, set())
    assert allowed(masks[1]).tolist() == [b]

    held.release.clear()  # it is now known to be slow, so its next mask is not waited for either
    assert compiler.fill_masks([quick, slow], [a, b], [0, 1], masks, timeout=1e6) == ({}, {1})
    assert compiler.fill_masks([slow], [-1], [1], masks, timeout=1e6, has_other_rows=True) == ({}, {0})
    threading.Timer(0.05, held.release.set).start()
    assert compiler.fill_masks([slow], [-1], [1], masks, timeout=1e6) == ({}, set())  # unless it is alone
    assert allowed(masks[1]).tolist() == [EOS]


def test_a_grammar_that_held_up_the_shared_batch_leaves_it(tiny_chat, monkeypatch):
    compiler, masks = GrammarCompiler(tiny_chat.path, VOCAB, [EOS]), np.zeros((2, 16), np.int32)
    matchers = [compiler.matcher({"type": "json_object"}), compiler.matcher(REPEATS)]
    held = Held(compiler, monkeypatch, matchers[0])
    assert compiler.fill_masks(matchers, [-1, -1], [0, 1], masks, timeout=0.01) == ({}, {0, 1})
    time.sleep(0.05)
    held.release.set()
    assert compiler.fill_masks(matchers, [-1, -1], [0, 1], masks, timeout=1e6) == ({}, set())
    held.release.clear()
    assert compiler.fill_masks(matchers, [-1, -1], [0, 1], masks, timeout=0.5) == ({}, {0})
    held.release.set()


def test_masks_with_a_timeout_equal_those_without(compiler, tokenizer):
    formats = [REPEATS, {"type": "json_object"}, {"type": "grammar", "grammar": 'start: "a"+'}, REPEATS]
    tokens, rows = [token for text in "a{az" for token in tokenizer.encode(text)], [3, 0, 2, 1]
    expected, masks = np.zeros((2, 4, 16), np.int32)
    failures = compiler.advance_and_fill(list(map(compiler.matcher, formats)), tokens, rows, expected)
    assert compiler.fill_masks(list(map(compiler.matcher, formats)), tokens, rows, masks, 1e6) == (failures, set())
    assert list(failures) == [3] and (masks == expected).all()
