import json
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema

from tests.pipeline.support import eventually

ROOT = Path(__file__).parents[2]


def example(name, *arguments):
    """The command that runs it on this checkout."""
    return [sys.executable, "-m", f"examples.{name}", *map(str, arguments)]


def test_the_quick_start_gets_sense_from_a_real_model(smollm2):
    printed = subprocess.run(
        example("quick_start", smollm2), cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert "batch: The capital of France is Paris." in printed
    assert "Mercury" in printed.partition("chat:")[2]
    assert re.search(r"regex: \d{4}-\d\d-\d\d\n$", printed)


def test_extraction_survives_ctrl_c_with_a_valid_record_or_a_reason_for_each_document(make_checkpoint, tmp_path):
    model = make_checkpoint(tokenizer=True, max_position_embeddings=2560, num_hidden_layers=1).path
    reviews = (ROOT / "examples/reviews.txt").read_text().splitlines()
    documents = ["", "too long 🦜" * 100, *(f"{number}. {reviews[number % 5]}" for number in range(30))]
    (tmp_path / "documents.txt").write_text("\r\n".join(documents), "utf-16")
    (tmp_path / "instruction.txt").write_text("#" * 2000)  # a token each
    engine = json.dumps({"device": "cpu", "max_batch_size": 4, "cache_max_entry_count": 100})
    output = tmp_path / "records.jsonl"
    flags = [
        "--model",
        model,
        "--engine",
        engine,
        "--instruction",
        tmp_path / "instruction.txt",
        "--max-new-tokens",
        90,
    ]
    command = example("extract_json", tmp_path / "documents.txt", output, *flags)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # or the child of a background job would ignore it
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as run:
        eventually(lambda: run.poll() is not None or (output.exists() and output.read_bytes().count(b"\n") >= 4))
        run.send_signal(signal.SIGINT)
        assert run.stderr.read().startswith(b"Interrupted")
    with output.open("ab") as stream:
        stream.write(b'{"line": 3')  # as if it had been killed while writing
    subprocess.run(command, cwd=ROOT, check=True)

    records = sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda record: record["line"])
    assert [record["line"] for record in records] == list(range(1, len(documents) + 1))
    assert "empty" in records[0]["error"] and "session_len is 2560" in records[1]["error"]
    assert {record["finish_reason"] for record in records[2:]} == {"stop", "length"}
    schema = runpy.run_path(str(ROOT / "examples/extract_json.py"))["SCHEMA"]
    for record in records[2:]:
        if record["finish_reason"] == "stop":
            jsonschema.validate(record["record"], schema)
    assert sum(record["cached_tokens"] >= 1984 for record in records[2:]) >= 20
