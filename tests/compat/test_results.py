"""A results file of format 1 can always be continued. Release 0.1.0 wrote those in results-v1/; never edit them."""

import json
import shutil
from pathlib import Path

FILES = Path(__file__).with_name("results-v1")


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_partial_file_keeps_its_answers_and_gains_the_others(tmcy, smollm2, tmp_path):
    model = tmp_path / "SmolLM2-135M-Instruct"  # format 1 knows a model by the last part of its name
    model.symlink_to(smollm2)
    output = Path(shutil.copy(FILES / "partial.jsonl", tmp_path))
    command = ["generate", model, "--device", "cpu", "--max-new-tokens", 8, "-i", FILES / "prompts.jsonl", "-o", output]
    assert "2 answers written, 0 of them errors; 2 were there already" in tmcy(*command).err
    assert output.read_bytes().startswith((FILES / "partial.jsonl").read_bytes())
    for record, released in zip(records(output), records(FILES / "full.jsonl"), strict=True):
        del released["digest"]
        assert released.items() <= record.items()
    assert "0 answers written, 0 of them errors; 4 were there already" in tmcy(*command).err
