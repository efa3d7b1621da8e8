"""Directories and hub ids. The hub's client is replaced; the `smollm2` fixture uses the real one."""

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from tmcy.checkpoint import CheckpointError, locate

SMALL = ["config.json", "tokenizer.model", "merges.txt", "chat_template.jinja", "model.safetensors.index.json"]
WEIGHTS = ["model-00001-of-00002.safetensors"]
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "modeling.py", "original/params.json"]


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    fetched = {}

    def snapshot_download(repo, *, revision, cache_dir, tqdm_class, **patterns):
        if repo != "someone/model":
            raise OSError("404: repository\nnot found")
        files = list(filter_repo_objects(SMALL + WEIGHTS + UNWANTED, **patterns))
        fetched.update(files=files, revision=revision, cache_dir=cache_dir)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return fetched


def test_only_the_files_that_are_read_are_fetched(fetched, tmp_path):
    assert locate("someone/model", "v2", tmp_path / "cache") == tmp_path
    assert fetched == {"files": SMALL + WEIGHTS, "revision": "v2", "cache_dir": tmp_path / "cache"}
    locate("someone/model", weights=False)
    assert fetched["files"] == SMALL
    locate("someone/model", weights=False, code=True)
    assert fetched["files"] == [*SMALL, "modeling.py"]


def test_a_directory_wins_over_a_hub_id_of_the_same_name(fetched, tmp_path, monkeypatch):
    (tmp_path / "someone/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert locate("someone/model") == tmp_path / "someone/model"
    assert not fetched


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("/no/such/model", "there is no directory '/no/such/model'"),
        ("./model", "there is no directory"),
        ("", "there is no directory"),
        (__file__, "is a file"),
        ("someone/else", "'someone/else' is not a directory, and .* 404: repository not found"),
    ],
)
def test_a_model_that_cannot_be_found_says_why(fetched, model, message):
    with pytest.raises(CheckpointError, match=message):
        locate(model)
