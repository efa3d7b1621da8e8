"""Which output files may be continued, and that the others are left as they are."""

import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.support.checkpoints import write_checkpoint
from tmcy import ChatTemplateConfig, GenerationConfig, TurbomindEngineConfig
from tmcy.checkpoint.files import stored_tensors
from tmcy.cli.digests import Run, digest, fingerprint
from tmcy.cli.prompt_files import Item


@pytest.fixture
def generate(tmcy, model, tmp_path):
    """Answers `prompts` with the checkpoint at `path`, into out.jsonl."""

    def generate(*flags, path=model[0], prompts=b"a\nb"):
        files = ["-i", "-", "-o", tmp_path / "out.jsonl"]
        return tmcy("generate", path, *model[1:], "--max-new-tokens", 2, *files, *flags, stdin=prompts)

    return generate


@pytest.mark.parametrize(
    "content",
    [
        b'{"index": [0, 1], "columns": ["score"]}',
        b'{"index": 0}',
        b'{"index": 0, "text": "mine"}',
        b'{"index": 0, "text": "mine"}\r{"index": 1, "text": "also',
        b'{"index": 0, "score": 0.5, "cut',
        b'{"index": 0, "digest": "0", "format": 3}\n',
        b"[" * 100_000,
        b" ",
        b"\xff\xfe{\0",
    ],
    ids=range(9),
)
def test_a_foreign_file_is_refused_and_unchanged(generate, tmp_path, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    status, _, err = generate()
    assert (status, (tmp_path / "out.jsonl").read_bytes()) == (1, content) and "out.jsonl, line 1" in err


def test_a_torn_record_stays_until_there_is_an_answer_to_replace_it(generate, tmp_path):
    (tmp_path / "out.jsonl").write_bytes(torn := b'{"index": 0, "text": "of format 1')
    assert generate(path=tmp_path / "no model").status == 1 and (tmp_path / "out.jsonl").read_bytes() == torn
    assert "2 answers written" in generate().err and b"of format 1" not in (tmp_path / "out.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("flags", "prompts", "difference"),
    [
        (["--quantization", "fp8"], b"a\nb\nc", "quantization was not set and is now fp8"),
        (["--quant-policy", "8"], b"a\nb", "quant_policy was not set and is now 8"),
        (["--system", "Be brief"], b"a\nb", "the chat template's settings differ"),
        (["--top-k", "2"], b"a\nb", ": the generation settings differ."),
        ([], b"a\nx", "line 2: this does not answer the same input with the same settings: the prompt or"),
        ([], b"a", "the input has fewer prompts"),
    ],
)
def test_another_run_is_refused_with_what_differs(generate, tmp_path, flags, prompts, difference):
    generate()
    before = (tmp_path / "out.jsonl").read_bytes()
    status, _, err = generate(*flags, prompts=prompts)
    assert (status, (tmp_path / "out.jsonl").read_bytes()) == (1, before) and difference in err


def test_a_checkpoint_is_known_by_its_content_and_not_by_its_name(generate, model, tmp_path):
    first, second, moved = (
        shutil.copytree(model[0], tmp_path / name) for name in ("runA/final", "runB/final", "moved")
    )
    tensor = stored_tensors(second)["model.layers.1.mlp.up_proj.weight"]
    np.memmap(tensor.path, np.uint8, "r+")[tensor.offset + tensor.nbytes // 2] ^= 1
    generate(path=first)
    assert "the model's weights or settings differ" in generate(path=second, prompts=b"a\nb\nc").err
    assert "1 answers written" in generate("--max-batch-size", 2, path=moved, prompts=b"a\nb\nc").err


def test_sharding_does_not_change_a_fingerprint(tmp_path):
    whole, sharded = (write_checkpoint(tmp_path / str(count), shards=count).path for count in (1, 3))
    assert fingerprint(whole, True) == fingerprint(sharded, True) != fingerprint(whole, False)


def test_a_new_setting_orphans_no_stored_result():
    @dataclass
    class Later(GenerationConfig):
        novelty: int = 0

    run = Run("HuggingFaceTB/SmolLM2-135M-Instruct", TurbomindEngineConfig(), ChatTemplateConfig(), False)
    item = Item(0, "line 1", "What is the capital of France?", Later(max_new_tokens=8))
    assert (run.format_1_digest(item, 0), digest(item, 0)) == ("f6242d04efc3", "96a1ceacf3-9cb0bc")
    using_it = replace(item, config=Later(max_new_tokens=8, novelty=1))
    assert run.format_1_digest(using_it, 0) is None and digest(using_it, 0) != digest(item, 0)
