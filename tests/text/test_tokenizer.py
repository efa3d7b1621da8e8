import json
import subprocess
import sys
import threading

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tmcy.text.chat_template import ChatTemplate
from tmcy.text.tokenizer import PromptTooLong, Tokenizer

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


def test_only_text_imports_transformers_and_the_command_never_imports_torch(tiny_chat):
    script = f"""
import sys
from tmcy import GenerationConfig, TurboMind
from tmcy.cli.main import main

def imported():
    return [name for name in ("transformers", "torch") if sys.modules.get(name)]

with TurboMind.from_pretrained({str(tiny_chat.path)!r}, {{"device": "cpu", "cache_max_entry_count": 8}}) as engine:
    engine.create_request().forward([5], GenerationConfig(max_new_tokens=2)).wait()
print(imported())
sys.argv[1:] = ["generate", {str(tiny_chat.path)!r}, "hi", "--device=cpu", "--cache-max-entry-count=8", "--regex=ok"]
main()
print(imported())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[]\nok\n['transformers']\n" and "PyTorch" not in result.stderr


def test_other_threads_run_while_a_text_is_encoded(llama3):
    tokenizer, text, seen = Tokenizer(llama3), "the user asks " * 50_000, []
    encoding, finished = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: (encoding.wait(), seen.append(finished.is_set())))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so the other thread runs only if the GIL is given up
    try:
        encoding.set()
        tokenizer.encode(text)
        finished.set()
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert seen == [False]


@pytest.mark.parametrize("unit", ["the user ", "a", " ", "🦜", "</s>"])
def test_a_text_far_too_long_is_refused_after_little_work_and_one_that_fits_never_is(llama3, monkeypatch, unit):
    tokenizer, sizes = Tokenizer(llama3), []
    fitting = unit * (50_000 // len(unit))
    tokenizer.check_fits(fitting, len(tokenizer.encode(fitting, False)))
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, special: sizes.append(len(text)) or encode(text, special))
    with pytest.raises(PromptTooLong, match=r"at least \d+ tokens, and session_len is 4096"):
        tokenizer.check_fits(unit * 1_000_000, 4096)
    assert sum(sizes) < 40_000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_and_templates_saved_on_windows_give_the_same_ids(llama3, encoding):
    messages = [{"role": "user", "content": "hi"}]
    expected = ChatTemplate(Tokenizer(llama3)).encode(messages)
    for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"):
        (llama3 / name).write_text((llama3 / name).read_text(), encoding, newline="\r\n")
    assert ChatTemplate(Tokenizer(llama3)).encode(messages) == expected


def test_a_bare_tokenizer_file_is_enough(llama3):
    expected = Tokenizer(llama3).encode("hi 12")
    for name in ("tokenizer_config.json", "config.json"):
        (llama3 / name).unlink()
        assert Tokenizer(llama3).encode("hi 12") == expected


@pytest.mark.parametrize("value", [5, ["</s>"], {"content": None}])
def test_a_special_token_that_is_not_text_is_named(llama3, value):
    (llama3 / "tokenizer_config.json").write_text(json.dumps({"eos_token": value}))
    with pytest.raises(ValueError, match="tokenizer_config.json: eos_token must be text"):
        Tokenizer(llama3)


def test_a_missing_or_damaged_file_is_named(llama3):
    path = llama3 / "tokenizer.json"
    path.write_text(path.read_text()[:500])
    with pytest.raises(ValueError, match="cannot load .*tokenizer.json"):
        Tokenizer(llama3)
    path.unlink()
    with pytest.raises(ValueError, match="has no tokenizer.json"):
        Tokenizer(llama3)
