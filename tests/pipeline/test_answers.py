"""What an answer holds."""

import numpy as np
import pytest

from tests.pipeline.support import exactly, open_pipeline, saying, tokens_until_idle
from tests.support.checkpoints import write_checkpoint
from tests.support.oracle import log_softmax, random_ids
from tests.text.forms import write_form
from tmcy import ChatTemplateConfig, GenerationConfig, Response, pipeline

EOS = 2


def both_ways(pipe, config, prompt="Hello"):
    """The whole response, once the streamed pieces are seen to add up to it."""
    whole, joined = pipe(prompt, config), Response("", 0, 0)
    pieces = list(pipe.stream_infer(prompt, gen_config=config))
    assert [piece.finish_reason for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
    for piece in pieces:
        assert joined.extend(piece).generate_token_len == len(joined.token_ids)
    assert (joined.text, joined.token_ids, joined.finish_reason) == (whole.text, whole.token_ids, whole.finish_reason)
    return whole


def test_text_is_wrapped_in_the_template_and_continued_greedily(tiny_chat, device):
    with open_pipeline(tiny_chat, device) as pipe:
        response = both_ways(pipe, GenerationConfig(max_new_tokens=12))
        prompt = pipe.tokenizer.encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    tiny_chat.assert_greedy(prompt, response.token_ids, device)
    assert (response.input_token_len, response.generate_token_len, response.finish_reason) == (
        len(prompt),
        12,
        "length",
    )


def test_every_form_of_one_prompt_gives_one_answer(pipe):
    config, messages = GenerationConfig(max_new_tokens=6), [{"role": "user", "content": "Hello"}]
    ids = pipe.chat_template.encode(messages)
    forms = [messages, messages[0], ids, np.array(ids)]
    raw = pipe(pipe.chat_template.render(messages), config, do_preprocess=False)
    assert [pipe(form, config) for form in forms] + [raw] == [pipe("Hello", config)] * 5


def test_the_stop_token_is_left_out_unless_asked_for(pipe):
    plain = both_ways(pipe, saying("Yes", logprobs=1))
    assert (plain.text, plain.finish_reason) == ("Yes", "stop")
    assert EOS not in plain.token_ids and len(plain.logprobs) == len(plain.token_ids)
    kept = both_ways(pipe, saying("Yes", include_stop_str_in_output=True, skip_special_tokens=False))
    assert (kept.text, kept.token_ids) == ("Yes<|im_end|>", [*plain.token_ids, EOS])


def test_a_length_limit_inside_a_character_shows_no_broken_one(pipe):
    texts = [both_ways(pipe, saying("🦜龘", max_new_tokens=limit)).text for limit in range(1, 9)]
    assert texts == [""] * 3 + ["🦜"] * 3 + ["🦜龘"] * 2


@pytest.mark.parametrize(
    ("script", "settings", "text"),
    [
        ("7.\nQ: and so on", {}, "7."),
        ("7.\nQ: and so on", {"include_stop_str_in_output": True}, "7.\nQ:"),
        ("7.\nQ", {}, "7.\nQ"),
        ("\nQ: 1\nQ: 2", {"min_new_tokens": 4}, "\nQ: 1"),
    ],
)
def test_a_stop_string_may_span_tokens(pipe, script, settings, text):
    response = both_ways(pipe, saying(script, stop_words=["\nQ:"], **settings))
    assert (response.text, response.finish_reason) == (text, "stop")


def test_a_stop_string_cancels_the_request_and_trims_its_outputs(pipe):
    before = tokens_until_idle(pipe.engine)
    script = {"type": "regex", "regex": "7#x{2000}"}
    config = GenerationConfig(
        response_format=script, max_new_tokens=2000, stop_words=["#"], logprobs=0, output_logits="generation"
    )
    response = pipe("Hello", config)
    assert (response.text, len(response.token_ids), len(response.logprobs), len(response.logits)) == ("7", 2, 2, 2)
    assert tokens_until_idle(pipe.engine) - before < 2000


def test_stop_ids_and_special_stop_words_stay_out_of_the_text(pipe):
    phrase = pipe.tokenizer.encode("#@")
    assert both_ways(pipe, saying("a#b#@c", stop_token_ids=[phrase])).text == "a#b"
    special = both_ways(pipe, GenerationConfig(logit_bias={1: 100}, stop_words=["<|im_start|>"]))
    assert (special.token_ids, special.finish_reason) == ([], "stop")


def test_a_stop_string_or_a_bad_word_may_contain_a_special_token(pipe):
    script = {"type": "grammar", "grammar": 'start: "a" <|im_start|> "system b" <|im_start|> "user c"'}
    response = both_ways(pipe, GenerationConfig(response_format=script, stop_words=["<|im_start|>user"]))
    assert (response.text, response.finish_reason) == ("asystem b", "stop")
    [mark] = pipe.tokenizer.encode("#")
    alternating = {"logit_bias": {1: 100, mark: 90}, "bad_token_ids": [[1, 1]], "max_new_tokens": 2}
    assert pipe("Hello", GenerationConfig(**alternating)).token_ids == [1, mark]
    assert pipe("Hello", GenerationConfig(**alternating, bad_words=["<|im_start|>#"])).token_ids != [1, mark]


def test_a_bad_word_is_avoided_however_it_could_be_spelt(pipe):
    letters = {token: 50 for text in ("t", "h", "e", "he", " the") for token in pipe.tokenizer.encode(text)}
    settings = {"logit_bias": letters, "do_sample": True, "temperature": 5, "random_seed": 0, "max_new_tokens": 60}
    assert "the" in pipe("Hello", GenerationConfig(**settings)).text
    avoiding = pipe("Hello", GenerationConfig(bad_words=["the"], **settings))
    assert "the" not in avoiding.text and "th" in avoiding.text and avoiding.generate_token_len == 60
    refused = pipe("Hello", GenerationConfig(bad_words=["the"], response_format=exactly("a")))
    assert "cannot be combined" in refused.error_message


def test_several_answers_differ_and_repeat_with_their_seed(pipe):
    config = GenerationConfig(n=3, do_sample=True, temperature=2, random_seed=11, max_new_tokens=8, ignore_eos=True)
    responses = pipe(["a", "b"], config)
    assert [(each.index, each.choice) for each in responses] == [(i, c) for i in range(2) for c in range(3)]
    assert len({tuple(each.token_ids) for each in responses}) == 6
    assert pipe("a", config) == responses[:3]
    assert pipe("a", config.snapshot(n=1, random_seed=13)).token_ids == responses[2].token_ids


def test_cross_entropy_matches_the_oracle_also_on_a_cached_prompt(pipe, tiny_chat):
    inputs = [random_ids(length, seed=length) for length in (2, 150)]
    expected = [-log_softmax(tiny_chat.logits(ids))[range(len(ids) - 1), ids[1:]].mean() for ids in inputs]
    assert pipe.get_ppl(inputs) == pytest.approx(expected, abs=1e-3)
    assert pipe.get_ppl(inputs[1]) == pytest.approx(expected[1:], abs=1e-3)
    with pytest.raises(ValueError, match="input 1: .*at least 2 tokens"):
        pipe.get_ppl([[3, 4], [3]])


def test_a_conversation_resends_its_history_through_the_cache(pipe):
    question = "The quick brown fox. " * 30
    session = pipe.chat(question, gen_config=saying("Yes"))
    config = GenerationConfig(max_new_tokens=5)
    text = "".join(piece.text for piece in pipe.chat("Why?", session, config, stream_response=True))
    assert session.history == [(question, "Yes"), ("Why?", text)]
    assert session.response.cached_tokens >= 64
    assert [message["role"] for message in session.messages] == ["user", "assistant"] * 2
    assert pipe(session.messages[:3], config).text == text

    pipe.chat("far too long 🦜" * 500, session)
    assert session.response.error_code == "context_length_exceeded" and len(session.messages) == 4


def test_a_template_config_changes_the_system_message_and_the_stops(tiny_chat):
    template = ChatTemplateConfig(meta_instruction="Be brief", stop_words=["!"])
    with pipeline(tiny_chat.path, {"device": "cpu", "cache_max_entry_count": 8}, template) as pipe:
        assert pipe.chat_template.render([{"role": "user", "content": "a"}]).startswith("<|im_start|>system\nBe brief")
        assert pipe("Hello", saying("Hi! More")).text == "Hi"


def test_a_sentencepiece_answer_keeps_its_first_space_only_where_it_means_something(tmp_path):
    with open_pipeline(write_checkpoint(write_form(tmp_path, "llama2"))) as pipe:
        [word] = pipe.tokenizer.encode("the", add_special_tokens=False)
        twice = GenerationConfig(logit_bias={word: 100}, max_new_tokens=2)
        assert both_ways(pipe, twice).text == "the the"
        assert pipe("and", twice, do_preprocess=False).text == " the the"
        assert both_ways(pipe, saying(" the 🦜")).text == " the 🦜"
