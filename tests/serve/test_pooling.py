"""Embeddings, reranking, classes and rewards, against the NumPy oracle's hidden states."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.pipeline.support import eventually, open_pipeline
from tests.serve.support import HELLO, error_of, serving
from tests.support.checkpoints import save_tensors, write_checkpoint
from tests.support.oracle import random_ids

TEXTS = ["Hello there", "The quick brown fox. " * 9, "Größe"]


def unit(vector):
    return vector / np.linalg.norm(vector)


@contextmanager
def serving_scores(directory, labels):
    """A server of `tiny_chat` under a score head, and the function from ids to that head's logits."""
    names = {"architectures": ["LlamaForSequenceClassification"], "id2label": dict(enumerate(labels))}
    model = write_checkpoint(directory, tokenizer=True, **names)
    head = np.random.default_rng(0).normal(0, 0.1, (len(labels), 128)).astype(np.float16)
    save_tensors(directory, load_file(directory / "model.safetensors") | {"score.weight": head})
    with open_pipeline(model) as pipe, serving(pipe) as server:
        yield server, lambda ids: head.astype(np.float32) @ model.hidden(ids)[-1]


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_through_openais_client(served, tiny_chat, encoding):
    ids = [served.pipe.tokenizer.encode(text) for text in TEXTS]
    expected = [unit(tiny_chat.hidden(each)[-1, :24]) for each in ids]
    for inputs, rows in (TEXTS, expected), (ids, expected), (TEXTS[0], expected[:1]), (ids[0], expected[:1]):
        answer = served.client.embeddings.create(model="tiny", input=inputs, dimensions=24, **encoding)
        np.testing.assert_allclose([entry.embedding for entry in answer.data], rows, atol=1e-4)
        assert [entry.index for entry in answer.data] == list(range(len(rows)))
        assert answer.usage.prompt_tokens == sum(map(len, ids[: len(rows)]))


def test_the_pipelines_settings_and_truncation(served, tiny_chat):
    ids = random_ids(30)
    [entry] = served.post("/v1/embeddings", input=ids, pooling="mean", normalize=False)["data"]
    np.testing.assert_allclose(entry["embedding"], tiny_chat.hidden(ids).mean(axis=0), atol=1e-4)
    [entry] = served.post("/pooling", input=ids)["data"]
    np.testing.assert_allclose(entry["data"], unit(tiny_chat.hidden(ids)[-1]), atol=1e-4)
    limit = served.pipe.engine.session_len
    assert served.post("/v1/embeddings", input=[5] * (limit + 1), truncate=True)["usage"]["total_tokens"] == limit


def test_rewards_and_reranking(tmp_path):
    with serving_scores(tmp_path, ["reward"]) as (served, logits):
        pipe, ids = served.pipe, random_ids(20)
        assert served.post("/pooling", input=[ids])["data"][0]["data"] == pytest.approx(logits(ids)[0], abs=1e-3)
        reward = logits(pipe.chat_template.prompt_ids(HELLO, {"add_generation_prompt": False}))[0]
        assert served.post("/pooling", messages=HELLO)["data"][0]["data"] == pytest.approx(reward, abs=1e-3)

        scores = [1 / (1 + np.exp(-logits(pipe.tokenizer.encode_pair("fox?", text))[0])) for text in TEXTS]
        best = np.argsort(scores)[::-1][:2].tolist()
        documents = [*TEXTS[:2], {"text": TEXTS[2]}]
        results = served.post("/v1/rerank", query="fox?", documents=documents, top_n=2)["results"]
        assert [(each["index"], each["document"]["text"]) for each in results] == [(i, TEXTS[i]) for i in best]
        assert [each["relevance_score"] for each in results] == pytest.approx([scores[i] for i in best], abs=1e-3)
        bare = served.post("/v2/rerank", query="fox?", documents=TEXTS, return_documents=False)["results"]
        assert [each.keys() for each in bare] == [{"index", "relevance_score"}] * 3

        status, message = error_of(served.http.post("/v1/chat/completions", json={"model": "tiny", "messages": HELLO}))
        assert status == 400 and "no LM head" in message


def test_classes(tmp_path):
    labels, ids = ["bad", "fair", "good"], random_ids(20)
    with serving_scores(tmp_path, labels) as (served, logits):
        [entry] = served.post("/classify", input=ids)["data"]
    odds = np.exp(logits(ids))
    assert entry["label"] == labels[odds.argmax()] and entry["probs"] == pytest.approx(odds / odds.sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        ("/v1/embeddings", {}, "exactly one of input and messages"),
        ("/v1/embeddings", {"input": []}, "is empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, "in input 1, the input is empty"),
        ("/v1/embeddings", {"input": [[1], [1, 9999]]}, "in input 1, "),
        ("/v1/embeddings", {"input": ["a", "long " * 9000]}, "in input 1, "),
        ("/v1/embeddings", {"input": "a", "dimensions": 129}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "pooling": "cls"}, "pooling method"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "no named prompts"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
        ("/classify", {"input": "a"}, "no score head"),
    ],
)
def test_what_cannot_be_pooled_is_explained(served, path, body, complaint):
    status, message = error_of(served.http.post(path, json=body))
    assert status == 400 and complaint in message


def test_an_abort_ends_a_large_request_and_frees_its_place(served):
    body = {"input": [random_ids(1000, seed) for seed in range(200)], "session_id": 7}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(served.http.post, "/v1/embeddings", json=body)
        eventually(lambda: served.post("/abort_request", session_id=7)["aborted"])
        assert error_of(reply.result()) == (503, "the request was aborted")
    eventually(lambda: served.pipe.engine.get_schedule_metrics().total_seqs == 0)
    assert served.metrics()["tmcy_queued_answers",] == 0
