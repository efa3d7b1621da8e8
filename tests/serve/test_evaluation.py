"""lm-eval must give the same scores through the server as through transformers."""

import json

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from tests.serve.support import serving
from tmcy import pipeline

DOCUMENTS = [
    {"question": "The capital of France is", "choices": ["Rome", "Paris", "a small cat"], "label": 1},
    {"question": "Two plus two equals", "choices": ["four", "five"], "label": 0},
    {"question": "Die Hauptstadt von Österreich ist", "choices": ["Köln", "Wien"], "label": 1},
    {"question": "A spider has this many legs:", "choices": ["6", "8"], "label": 1},
]

TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{choices[label]}}.",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": " {{choices[label]}}",
        "generation_kwargs": {"until": [".", " of the", "\n"], "max_gen_toks": 5, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def evaluate(model, folder):
    data = {"data_files": {"test": str(folder / "documents.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    tasks = [{"task": name, **common, **task} for name, task in TASKS.items()]
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)


def figures(report):
    metrics = [(name, entry["metric"]) for name, task in TASKS.items() for entry in task["metric_list"]]
    return {metric: report["results"][name][f"{metric},none"] for name, metric in metrics}


def answers(report, task):
    return [answer for sample in report["samples"][task] for answer in sample["filtered_resps"]]


def test_scores_are_those_of_transformers(smollm2, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # the task is local: tell no one
    (tmp_path / "documents.jsonl").write_text("".join(json.dumps(document) + "\n" for document in DOCUMENTS))
    expected = evaluate(HFLM(str(smollm2), device="cpu", dtype="float32", batch_size=4), tmp_path)
    with pipeline(smollm2, {"device": "cpu", "cache_max_entry_count": 16}) as pipe, serving(pipe) as served:
        url = f"{served.url}/v1/completions"
        report = evaluate(LocalCompletionsAPI(url, model="tiny", tokenizer=str(smollm2), batch_size=4), tmp_path)

    assert figures(report) == pytest.approx(figures(expected), rel=1e-3)
    (scores, greedy), (expected_scores, expected_greedy) = (
        zip(*answers(each, "choose"), strict=True) for each in (report, expected)
    )
    assert scores == pytest.approx(expected_scores, abs=2e-3)
    assert greedy == expected_greedy and {True, False} == set(greedy)
    assert answers(report, "read") == pytest.approx(answers(expected, "read"), abs=5e-3)
    assert answers(report, "write") == answers(expected, "write")
