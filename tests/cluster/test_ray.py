import json
import os
import subprocess
import sys
from pathlib import Path

from tests.pipeline.support import open_pipeline
from tmcy import GenerationConfig

ROOT = Path(__file__).parents[2]


def test_the_example_returns_every_row_once_with_the_librarys_answer(tiny_chat, tmp_path):
    prompts = [*(f"Größe {number}" for number in range(22)), "too long 🦜" * 50]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    engine = {"device": "cpu", "session_len": 128, "max_batch_size": 4, "cache_max_entry_count": 8}
    flags = {"model": tiny_chat.path, "engine": json.dumps(engine), "actors": 2, "batch-size": 5, "max-new-tokens": 4}
    command = [sys.executable, "examples/ray_batch.py", tmp_path / "prompts.txt", tmp_path / "answers"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    environment["RAY_worker_niceness"] = "0"  # at Ray's default of 15, other tests would starve its workers
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr

    lines = [line for path in (tmp_path / "answers").iterdir() for line in path.read_bytes().splitlines()]
    rows = sorted(map(json.loads, lines), key=lambda row: row["line"])
    with open_pipeline(tiny_chat, **engine) as pipe:
        expected = pipe(prompts, GenerationConfig(max_new_tokens=4))
    assert [(row["prompt"], row["generated_text"], row["finish_reason"], row["error"]) for row in rows] == [
        (prompt, each.text, each.finish_reason, each.error_message)
        for prompt, each in zip(prompts, expected, strict=True)
    ]
    assert rows[-1]["finish_reason"] == "error"
