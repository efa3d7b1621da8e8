import json
import os
import signal
import subprocess
import sys

import pytest

from tests.comm.test_mpi import launch
from tests.pipeline.support import eventually, exactly, open_pipeline
from tmcy import GenerationConfig

PROMPTS = ["Hello", "Größe?", "你好 🦜", "the\u2028fox"]
SHORT = ["--max-new-tokens", "4"]


def records(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def write_jsonl(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


@pytest.fixture(scope="module")
def library(tiny_chat):
    with open_pipeline(tiny_chat) as pipe:
        yield pipe


def test_a_prompt_gets_the_librarys_answer(tmcy, model, library):
    flags = ["--temperature", "1.5", "--seed", "3", "--raw", *SHORT]
    config = GenerationConfig(do_sample=True, temperature=1.5, random_seed=3, max_new_tokens=4)
    status, out, err = tmcy("generate", *model, *flags, "Hello")
    assert (status, out) == (0, library("Hello", config, do_preprocess=False).text + "\n")
    assert "cut at its length limit" in err


def test_a_schema_file_shapes_the_answer(tmcy, model, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"enum": ["größe"]}', "utf-16")
    assert json.loads(tmcy("generate", *model, "Hello", "--json-schema", schema).out) == "größe"


@pytest.mark.parametrize("name", ["prompts.txt", "PROMPTS.JSONL"])
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n \r\n"), ("utf-16-be", "\r")]
)
def test_a_file_gives_the_same_answers_however_it_was_saved(tmcy, model, library, tmp_path, name, encoding, ending):
    lines = PROMPTS if name.endswith("txt") else [json.dumps({"prompt": each}, ensure_ascii=False) for each in PROMPTS]
    (tmp_path / name).write_bytes(ending.join(lines).encode(encoding))
    answers = records(tmcy("generate", *model, *SHORT, "--input", tmp_path / name).out)
    expected = library(PROMPTS, GenerationConfig(max_new_tokens=4))
    assert [(each["index"], each["prompt_tokens"], each["text"]) for each in answers] == [
        (each.index, each.input_token_len, each.text) for each in expected
    ]


def test_lines_carry_their_own_ids_settings_and_errors_in_input_order(tmcy, model):
    lines = [
        {"id": "slow", "prompt": "a", "response_format": exactly("x" * 40)},
        {"id": 7, "messages": [{"role": "user", "content": "b"}], "response_format": exactly("y"), "n": 2},
        {"prompt": "🦜" * 100},
        {"prompt": [3, 4], "max_new_tokens": 0, "return_ppl": True},
    ]
    stdin = "\n\n".join(map(json.dumps, lines)).encode()
    status, out, err = tmcy("generate", *model, "--input", "-", "--format", "jsonl", stdin=stdin)
    answers = records(out)
    assert [(each["index"], each.get("choice"), each.get("id"), each["text"]) for each in answers[:3]] == [
        (0, None, "slow", "x" * 40),
        (1, 0, 7, "y"),
        (1, 1, 7, "y"),
    ]
    assert answers[3]["finish_reason"] == "error" and "session_len is 256" in answers[3]["error"]
    assert answers[4]["ppl"] > 0
    assert status == 0 and "line 5: the input has" in err and "5 answers written, 1 of them errors" in err


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"prompt": "a",}', "column 16: not valid JSON"),
        (b'{"promt": "a"}', "did you mean 'prompt'"),
        (b'{"id": 1}', "either 'prompt' or 'messages'"),
        (b'{"prompt": 5}', "a string or a list"),
        (b'{"prompt": "a", "top_p": 2}', "top_p"),
        (b"[", "one whole JSON object on each line"),
        (b'{"prompt": "Gr\xf6\xdfe"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_before_any_model_loads(tmcy, tmp_path, line, complaint):
    (tmp_path / "in.jsonl").write_bytes(b'"fine"\n\n' + line)
    status, out, err = tmcy("generate", tmp_path / "no model", "-i", tmp_path / "in.jsonl")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "in.jsonl, line 3" in err and complaint in err


def test_a_file_cut_anywhere_is_continued_to_the_same_bytes(tmcy, model, tmp_path):
    output = tmp_path / "out.jsonl"
    command = ["generate", *model, *SHORT, "-n", "2", "--top-k", "9", "--seed", "1"]
    command += ["-i", write_jsonl(tmp_path / "in.jsonl", PROMPTS), "-o", output]
    tmcy(*command)
    whole = output.read_bytes()
    first = whole.index(b"\n") + 1
    for cut in (3, first - 1, first, first + 20, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:cut])
        assert f"{whole[:cut].count(10)} were there already" in tmcy(*command).err
        assert output.read_bytes() == whole


def test_ctrl_c_loses_nothing_and_the_next_run_repeats_nothing(tmcy, model, tmp_path):
    output, count = tmp_path / "out.jsonl", 100
    lines = [{"id": number, "prompt": "a", "response_format": exactly(f"answer {number}")} for number in range(count)]
    command = ["generate", *model, "--format", "jsonl", "-i", "-", "-o", str(output)]
    stdin = write_jsonl(tmp_path / "in.jsonl", lines).read_bytes()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or the child of a background job would ignore it
    with subprocess.Popen(
        [sys.executable, "-m", "tmcy", *command], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        try:
            run.stdin.write(stdin)  # the pipe stays open, so the run cannot end by itself
            run.stdin.flush()
            eventually(lambda: output.exists() and output.read_bytes().count(b"\n") >= 10)
            assert "another process is writing" in tmcy(*command, stdin=stdin).err
            run.send_signal(signal.SIGINT)
            assert run.wait(120) == 130
            assert run.stderr.read() == b"tmcy: interrupted; run the same command again to continue\n"
        finally:
            run.kill()
    kept = output.read_text()
    assert 10 <= len(records(kept)) < count
    assert tmcy(*command, stdin=stdin).status == 0
    assert output.read_text().startswith(kept)
    assert [(each["id"], each["text"]) for each in records(output.read_text())] == [
        (number, f"answer {number}") for number in range(count)
    ]


def test_an_output_of_other_prompts_or_settings_is_left_untouched(tmcy, model, tmp_path):
    source, output, notes = write_jsonl(tmp_path / "in.jsonl", PROMPTS), tmp_path / "out.jsonl", tmp_path / "notes"
    notes.write_text("my notes")
    tmcy("generate", *model, *SHORT, "-i", source, "-o", output)
    edited = write_jsonl(tmp_path / "edited.jsonl", [PROMPTS[0], "other", *PROMPTS[2:]])
    for prompts, target, flags, line in [
        (edited, output, [], 2),
        (source, output, ["--raw"], 1),
        (source, source, [], 1),
        (source, notes, [], 1),
    ]:
        before = target.read_bytes()
        status, _, err = tmcy("generate", *model, *SHORT, *flags, "-i", prompts, "-o", target)
        assert status == 1 and f"line {line}: this does not answer the same input" in err
        assert target.read_bytes() == before


def test_of_two_nodes_only_the_leader_reads_and_writes(tmcy, model, tmp_path):
    command = ["generate", *model, *SHORT, "-i", str(write_jsonl(tmp_path / "in.jsonl", PROMPTS))]
    result = launch("-m", "tmcy", *command, "-o", str(tmp_path / "out.jsonl"), "--tp", "2", "--nnodes", "2")
    assert result.returncode == 0, result.stderr
    assert records((tmp_path / "out.jsonl").read_text()) == records(tmcy(*command).out)


def test_an_ascii_locale_still_gets_the_answer(model):
    command = [sys.executable, "-m", "tmcy", "generate", *model, "hi", "--regex", r"\x{f6}"]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert result.stdout == "ö\n".encode()
