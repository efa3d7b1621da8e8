"""The examples for hidden states and for Generation alone run, without PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support.oracle import LOGIT_TOLERANCE

ROOT = Path(__file__).parents[2]
RUN = """
import runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
assert "torch" not in sys.modules
"""
PASSAGES = [f"{text} {i}" for i in range(4) for text in ("The fox jumps over the lazy dog.", "你好, 世界, 你好, 世界")]


def run_example(name, *arguments):
    command = [sys.executable, "-c", RUN, f"examples/{name}.py", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_passages_get_the_reference_vectors_and_are_clustered(tiny_chat, device, tmp_path, pooling):
    (tmp_path / "passages.txt").write_text("\n\n".join(PASSAGES), "utf-16")
    files = {"model": tiny_chat.path, "passages": tmp_path / "passages.txt", "save": tmp_path / "vectors.npy"}
    options = files | {"device": device, "pooling": pooling, "clusters": 2, "cache-bytes": 4 << 20}
    printed = run_example("cluster_passages", *(f"--{name}={value}" for name, value in options.items()))

    tokenizer = Tokenizer.from_file(str(tiny_chat.path / "tokenizer.json"))
    states = [tiny_chat.hidden(tokenizer.encode(passage).ids) for passage in PASSAGES]
    expected = [rows.mean(axis=0) if pooling == "mean" else rows[-1] for rows in states]
    np.testing.assert_allclose(np.load(files["save"]), expected, atol=LOGIT_TOLERANCE[device])
    if pooling == "mean":
        first, second = printed.split("Cluster 1, 4 passages")
        assert (first.count("The fox jumps"), second.count("你好, 世界, 你好")) == (3, 3)


def test_generation_alone_follows_each_rows_config(device):
    lines = dict(
        line.strip().split(": ") for line in run_example("generation_alone", f"--device={device}").splitlines()
    )
    assert lines["greedy"] == "'the the the the ' (length)"
    assert lines["until 'e '"] == "'the ' (stop)"
    assert "th" not in lines["never 'th'"].removesuffix("(length)")
    assert len(set(lines["penalised"])) > len(set(lines["greedy"]))
