"""The pipeline's pooling calls and `tmcy embed`, on a model that also generates."""

import itertools
import json

import numpy as np
import pytest

from tests.support.adapters import write_adapter
from tests.support.commands import tmcy  # noqa: F401  (a fixture)
from tests.support.oracle import LOGIT_TOLERANCE, log_softmax, random_ids, to_numpy
from tmcy import GenerationConfig, PoolingParams, Tokenizer, pipeline

SETTINGS = {"session_len": 256, "max_batch_size": 4, "cache_max_entry_count": 16}
FLAGS = ["--device", "cpu", "--session-len", 256, "--max-batch-size", 4, "--cache-max-entry-count", 16]


@pytest.fixture(scope="module")
def pipe(tiny_chat, device):
    with pipeline(tiny_chat.path, SETTINGS | {"device": device}) as opened:
        yield opened


def unit(vector):
    return vector / np.linalg.norm(vector)


def test_embeddings_keep_the_order_of_many_inputs_and_take_an_adapter(pipe, tiny_chat, tmp_path, device):
    inputs, adapter = [random_ids(1 + 41 * seed % 200, seed) for seed in range(30)], write_adapter(tmp_path, tiny_chat)
    pipe.engine.load_adapter("tuned", adapter.path)
    for name, oracle in (None, tiny_chat), ("tuned", adapter.merged):
        expected = [unit(oracle.hidden(ids)[-1]) for ids in inputs]
        got = to_numpy(pipe.embed(iter(inputs), adapter_name=name))
        np.testing.assert_allclose(got, expected, atol=0.1 * LOGIT_TOLERANCE[device])
    assert pipe.embed([]).shape == (0, 128) and pipe.embed("one", dimensions=8).shape == (1, 8)


def test_an_endless_input_is_drawn_as_there_is_room_and_leaving_cancels(pipe):
    drawn = itertools.count()
    outputs = pipe.pooler.embedding().outputs([5, 6 + number % 100] for number in drawn)
    assert len(list(itertools.islice(outputs, 20))) == 20
    outputs.close()
    assert next(drawn) <= 20 + 2 * SETTINGS["max_batch_size"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe: pipe.embed(["a", ""]), "in input 1, the input is empty"),
        (lambda pipe: pipe.embed(["a", None]), "in input 1, a prompt is a string"),
        (lambda pipe: pipe.embed([[5], [5, 512]]), "in input 1, .*512"),
        (lambda pipe: pipe.embed("long " * 100_000), "in input 0, the input has at least"),
        (lambda pipe: pipe.embed("a", dimensions=0), "dimensions must be at least 1"),
        (lambda pipe: pipe.embed([], dimensions=129), "dimensions must be at most 128"),
        (lambda pipe: pipe.embed("a", pooling="max"), "'last', 'mean'"),
        (lambda pipe: pipe.embed("a", prompt_name="query"), "no named prompts"),
        (lambda pipe: pipe.embed([5, 6], prompt="Query: "), "must be a string"),
        (lambda pipe: pipe.embed("a", adapter_name="other"), "there is no adapter 'other'"),
        (lambda pipe: pipe.classify("a"), "no score head"),
        (lambda pipe: pipe.get_reward_score([5]), "no score head"),
        (lambda pipe: pipe.rerank("a", ["b"]), "cannot rerank"),
        (lambda pipe: PoolingParams(score=True, normalize=True), "cannot be combined"),
    ],
)
def test_what_cannot_be_pooled_raises(pipe, call, message):
    with pytest.raises(ValueError, match=message):
        call(pipe)


def test_scores_from_a_position_on_and_hidden_states_reach_the_response(pipe, tiny_chat, device):
    ids, tolerance = random_ids(80), LOGIT_TOLERANCE[device]
    config = GenerationConfig(max_new_tokens=0, logprob_start_len=70, logprobs=0, return_ppl=True)
    expected = log_softmax(tiny_chat.logits(ids))[np.arange(70, 79), ids[71:]]
    pipe(ids[:72], config)
    response = pipe(ids, config)
    assert response.cached_tokens == 64 and response.logprobs == response.prompt_logprobs
    scores = [entry[token] for entry, token in zip(response.logprobs, ids[71:], strict=True)]
    np.testing.assert_allclose([*scores, -response.ppl], [*expected, expected.mean()], atol=tolerance)
    states = pipe(ids, GenerationConfig(max_new_tokens=1, output_hidden_states="all", hidden_layers=[2])).hidden_states
    np.testing.assert_allclose(to_numpy(states), [tiny_chat.hidden(ids)], atol=tolerance)


def test_the_command_writes_lines_or_a_matrix_and_overwrites_nothing(tmcy, tiny_chat, tmp_path):  # noqa: F811
    texts, source, matrix = ["Hello", "long " * 300, "Größe"], tmp_path / "texts.csv", tmp_path / "out.npy"
    source.write_text(
        "id,Text,shelf\r\n" + "".join(f"{i}x,{text},top\r\n" for i, text in enumerate(texts)), "utf-8-sig"
    )
    with pipeline(tiny_chat.path, SETTINGS | {"device": "cpu"}) as pipe:
        expected = pipe.embed(texts, pooling="mean", dimensions=16, truncate=True)
    command = [
        "embed",
        tiny_chat.path,
        *FLAGS,
        "-i",
        source,
        "--column",
        "text",
        "--pooling",
        "mean",
        "--dimensions",
        16,
    ]

    status, out, err = tmcy(*command)
    first, second, third = map(json.loads, out.splitlines())
    assert status == 0 and "line 3: the input has" in err and "the limit is 256" in second["error"]
    assert (third["id"], third["shelf"], third["index"]) == ("2x", "top", 2)
    np.testing.assert_allclose([first["embedding"], third["embedding"]], expected[::2], atol=1e-5)

    assert tmcy(*command, "--truncate", "-o", matrix).status == 0
    for target in matrix, source:
        assert "exists; remove it" in tmcy(*command, "-o", target).err
    np.testing.assert_allclose(np.load(matrix), expected, atol=1e-5)
    assert tmcy(*command, "--dimensions", 500, "-o", tmp_path / "never.npy").status == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npy", "texts.csv"]


def test_a_files_texts_may_name_adapters_and_keep_any_other_column(tmcy, tiny_chat, tmp_path):  # noqa: F811
    adapters = {name: write_adapter(tmp_path / name, tiny_chat, seed=seed) for seed, name in enumerate("12")}
    (source := tmp_path / "texts.tsv").write_text("prompt\tadapter_name\ttemperature\tindex\nHi\t\twarm\t7\nHi\t2\t\t8")
    named = [f"{name}={adapter.path}" for name, adapter in adapters.items()]
    out = tmcy("embed", tiny_chat.path, *FLAGS, "-i", source, "--prompt", "Say ", "--adapters", *named).out
    records, ids = [json.loads(line) for line in out.splitlines()], Tokenizer(tiny_chat.path).encode("Say Hi")
    assert [(each["temperature"], each["input_index"], each["index"]) for each in records] == [
        ("warm", "7", 0),
        ("", "8", 1),
    ]
    for record, adapter in zip(records, adapters.values(), strict=True):
        np.testing.assert_allclose(record["embedding"], unit(adapter.merged.hidden(ids)[-1]), atol=1e-4)
