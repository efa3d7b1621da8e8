"""The forms of a call: what is taken, and what is refused by name."""

import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.pipeline.support import saying
from tmcy import GenerationConfig

SHORT = GenerationConfig(max_new_tokens=3)
TEXTS = ["The quick brown fox", "Hello"]


@pytest.mark.parametrize("tensors", [None, "np", "pt"])
def test_what_a_tokenizer_returns_is_a_prompt(pipe, tiny_chat, tensors):
    tokenizer = AutoTokenizer.from_pretrained(tiny_chat.path, pad_token="<|im_end|>", padding_side="left")
    ids = tokenizer(TEXTS)["input_ids"]
    padded, each = (
        tokenizer(TEXTS, padding=True, return_tensors=tensors),
        [tokenizer(text, return_tensors=tensors) for text in TEXTS],
    )
    assert pipe(padded, SHORT) == pipe(each, SHORT) == pipe(ids, SHORT)
    assert pipe.get_ppl(padded) == pytest.approx(pipe.get_ppl(ids))
    assert pipe.get_ppl(each[0]) == pytest.approx(pipe.get_ppl(ids[0]))


def test_a_tensor_is_a_prompt_and_its_rows_are_a_batch(pipe):
    ids = [[5, 6, 7], [8, 9, 10]]
    assert pipe(torch.tensor(ids[0]), SHORT) == pipe(ids[0], SHORT)
    assert pipe(torch.tensor(ids), SHORT) == pipe(list(torch.tensor(ids)), SHORT) == pipe(ids, SHORT)
    assert pipe.get_ppl(torch.tensor(ids[0])) == pytest.approx(pipe.get_ppl(ids[0]))


def test_a_bad_id_is_named_by_its_place(pipe):
    assert "item 2 is None" in pipe([1, 1, None]).error_message


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("input_embeddings", np.zeros((1, 64)), "forward"),
        ("generation_config", SHORT, "gen_config"),
        ("max_tokens", 5, "GenerationConfig"),
        ("stream", True, "not an argument"),
    ],
)
def test_an_argument_that_belongs_elsewhere_is_refused_by_name(pipe, name, value, advice):
    with pytest.raises(TypeError, match=f"{name} .*{advice}"):
        pipe([5, 6], **{name: value})


def test_a_variable_that_the_template_does_not_read_gets_a_warning(pipe, caplog):
    assert pipe("Hello", saying("ok"), enable_thinkng=False, add_generation_prompt=True).text == "ok"
    assert caplog.messages == ["enable_thinkng has no effect: the model's chat template does not read it"]


@pytest.mark.parametrize(
    "prompt", ["word " * 800_000, [{"role": "user", "content": "a"}] * 50_000], ids=["text", "turns"]
)
@pytest.mark.parametrize("templated", [True, False])
def test_a_prompt_far_too_long_is_refused_without_being_counted(pipe, prompt, templated):
    response = pipe(prompt, SHORT, templated)
    assert (response.error_code, response.input_token_len) == ("context_length_exceeded", 0)


def test_a_response_is_plain_data_with_its_times_and_weight_version(pipe):
    response = pickle.loads(pickle.dumps(pipe("Hello", saying("a#b", stop_words=["#"]))))
    assert (response.text, response.stop_string, response.weight_version) == ("a", "#", 0)
    assert 0 < response.metrics.enqueue_time <= response.metrics.first_token_time


def test_a_forked_child_is_told_at_once_and_the_parent_goes_on(pipe):
    def child():
        with pipe, pytest.raises(RuntimeError, match="belongs to the parent process"):
            pipe("Hello", SHORT)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert pipe("Hello", saying("ok")).text == "ok"
