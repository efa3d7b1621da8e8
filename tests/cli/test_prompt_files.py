"""Each format of prompt file, as people and their tools save it."""

import json

import pandas as pd
import pytest

from tests.pipeline.support import exactly
from tmcy import GenerationConfig
from tmcy.cli.prompt_files import read_items

ROWS = [
    {"id": "007", "prompt": 'Größe; "so",\tor\n\nnot', "max_tokens": 8, "temperature": 0.5, "topic": "a, b"},
    {"id": "b", "prompt": "你好 " + "x" * 200_000, "max_tokens": None, "temperature": None, "topic": "c"},
]
SAVED = {
    "comma.csv": lambda table, path: table.to_csv(path, index=False),
    "excel.CSV": lambda table, path: table.to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "unicode text.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "all quoted.csv": lambda table, path: table.to_csv(path, index=False, quoting=1),
    "array.json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "array on one line.jsonl": lambda table, path: table.to_json(path, orient="records"),
    "lines.json": lambda table, path: table.to_json(path, orient="records", lines=True),
}


@pytest.fixture
def read(tmp_path):
    def read(name, text, column=None):
        (tmp_path / name).write_text(text)
        return list(read_items(str(tmp_path / name), None, GenerationConfig(), column))

    return read


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_alike_in_every_form_that_pandas_writes(tmp_path, name):
    SAVED[name](pd.DataFrame(ROWS), tmp_path / name)
    items = list(read_items(str(tmp_path / name), None, GenerationConfig()))
    assert [(item.id, item.prompt, item.extras) for item in items] == [
        (row["id"], row["prompt"], {"topic": row["topic"]}) for row in ROWS
    ]
    sampling = GenerationConfig(max_new_tokens=8, temperature=0.5, do_sample=True)
    assert [item.config for item in items] == [sampling, GenerationConfig()]


def test_titles_empty_rows_and_loose_names_do_not_matter(read):
    first, second = read("a.csv", "sep=;\nMy prompts\n\n; Prompt ;Max Tokens;stop;\n0;a;4;1;\n;;;;\n1;b\n")
    assert (first.prompt, first.place, first.extras) == ("a", "line 5", {"column_1": "0"})
    assert first.config == GenerationConfig(max_new_tokens=4, stop_words=["1"])
    assert (second.prompt, second.index, second.place) == ("b", 1, "line 7")


def test_a_single_column_is_never_split(read):
    assert [item.prompt for item in read("a.csv", 'prompt\nyes, or; no\n"a\nb"\n')] == ["yes, or; no", "a\nb"]


def test_another_column_may_hold_the_prompt(read):
    for name, text in (("a.csv", "prompt,Question\nx,y\n"), ("a.json", '[{"prompt": "x", "Question": "y"}]')):
        (item,) = read(name, text, column="question")
        assert (item.prompt, item.extras) == ("y", {"prompt": "x"})


def test_an_openai_batch_file_gives_its_requests(read):
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "hi"}]
    chat = {"messages": messages, "max_completion_tokens": 5, "seed": 1, "logprobs": True, "top_logprobs": 2}
    requests = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat | {"model": "m", "tools": []}},
        {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": "hi", "stop": "."}},
    ]
    first, second = read("a.jsonl", "\n".join(map(json.dumps, requests)))
    assert (first.id, first.extras, first.arguments, first.raw) == ("a", {"custom_id": "a"}, {"tools": []}, False)
    assert [message["role"] for message in first.prompt] == ["system", "user"]
    assert first.config == GenerationConfig(max_new_tokens=5, random_seed=1, logprobs=2)
    assert (second.prompt, second.raw, second.config.stop_words) == ("hi", True, ["."])


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("a.csv", "question,answer\na,b", "no column called 'prompt' or 'messages'.*--column"),
        ("a.csv", "id,prompt\n1,a\n2,yes, or no", "line 3: this row has 3 cells and the header 2"),
        ("a.csv", 'id,prompt\n1,"never closed\n2,b', "line 2: .*ends with a quote"),
        ("a.csv", "prompt,Prompt\na,b", "2 columns are called 'prompt'"),
        ("a.csv", "id,prompt\nTotal,", "line 2: the prompt is empty"),
        ("a.csv", "prompt;max_tokens\na;1.000", "must be an integer, not '1.000'"),
        ("a.tsv", "prompt\ttemperature\na\tNaN", "temperature must be between"),
        ("a.csv", "prompt,temprature\na,1", "did you mean 'temperature'"),
        ("a.json", '\n[\n"a",\n\n"b",,]', "line 5, column 5: not valid JSON"),
        ("a.json", '["a", 5]', "item 2: "),
        ("a.jsonl", '{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "given twice"),
        ("a.jsonl", '{"prompt": "a", "tools": "f"}', "tools must be a list"),
        ("a.jsonl", '{"custom_id": 1, "url": "/v1/embeddings", "body": {}}', "not '/v1/embeddings'"),
        ("a.jsonl", '{"custom_id": 1, "body": {"messages": [], "audio": {}}}', "unknown field in the body 'audio'"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_place(read, name, text, complaint):
    with pytest.raises(ValueError, match=f"{name}.*{complaint}"):
        read(name, text)


def test_two_rows_get_two_answers_with_their_other_columns(tmcy, model, tmp_path):
    (tmp_path / "in.csv").write_text('index,prompt,priority,max_tokens\n7,"a\nb",x,1\n8,c,y,2\n')
    answers = [json.loads(line) for line in tmcy("generate", *model, "-i", tmp_path / "in.csv").out.splitlines()]
    assert [(each["index"], each["input_index"], each["priority"], each["generated_tokens"]) for each in answers] == [
        (0, "7", "x", 1),
        (1, "8", "y", 2),
    ]


def test_a_line_reaches_the_template_and_gets_the_outputs_that_it_asks_for(tmcy, model, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{{ '#' * (tools or []) | length }}{{ '#' * (more or 0) }}{{ '#' if enable_thinking }}"
    )
    tool = {"type": "function", "function": {"name": "f"}}
    lines = [
        {"prompt": "a", "tools": [tool, tool], "tool_choice": "none", "max_tokens": 1},
        {"prompt": "a", "chat_template_kwargs": {"more": 4}, "enable_thinking": True, "max_tokens": 1},
        {"prompt": [5, 6], "response_format": exactly("#"), "output_last_hidden_state": "generation"},
    ]
    flags = ["-i", "-", "--format", "json", "--chat-template", tmp_path / "t.jinja"]
    out = tmcy("generate", *model, *flags, stdin=json.dumps(lines).encode()).out
    answers = [json.loads(line) for line in out.splitlines()]
    assert [each["prompt_tokens"] for each in answers] == [2, 5, 2]
    assert len(answers[2]["last_hidden_state"]) == 2 and any(answers[2]["last_hidden_state"][0])


def test_a_lines_tool_call_comes_back_parsed(tmcy, model):
    line = {"prompt": "a", "tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}
    flags = ["-i", "-", "--format", "jsonl", "--tool-call-parser", "hermes"]
    record = json.loads(
        tmcy("generate", *model, *flags, stdin=json.dumps(line | {"parallel_tool_calls": 0}).encode()).out
    )
    assert [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in record["tool_calls"]] == [
        ("f", {})
    ]
    assert record["setup"]["tool_call_parser"] == "hermes"
