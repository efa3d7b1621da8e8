"""Directories and hub ids. The hub's client is replaced; the `smollm2` fixture uses the real one."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from tmcy import Tokenizer
from tmcy.checkpoint import CheckpointError, locate

SMALL = ["config.json", "tokenizer.model", "merges.txt", "chat_template.jinja", "model.safetensors.index.json"]
WEIGHTS = ["model-00001-of-00002.safetensors"]
GPTQ = "gptq_model-4bit-128g.safetensors"
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "modeling.py", "original/params.json"]


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    fetched = {}

    def snapshot_download(repo, *, revision, cache_dir, tqdm_class, **patterns):
        if repo == "someone/gptq":
            for name in filter_repo_objects(["config.json", GPTQ], **patterns):
                (tmp_path / name).touch()
            return str(tmp_path)
        if repo == "someone/glm":
            index = {"weight_map": {"a": WEIGHTS[0], "b": "mtp.safetensors"}}
            for name in filter_repo_objects([*SMALL, *WEIGHTS, *UNWANTED, "mtp.safetensors"], **patterns):
                (tmp_path / name).write_text(json.dumps(index))
            return str(tmp_path)
        if repo != "someone/model":
            raise OSError("404: repository\nnot found")
        files = list(filter_repo_objects(SMALL + WEIGHTS + UNWANTED, **patterns))
        for name in files:
            (tmp_path / name).touch()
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


def test_weights_of_another_name_are_fetched_when_there_are_no_others(fetched):
    assert (locate("someone/gptq") / GPTQ).exists()


def test_every_file_that_the_index_lists_is_fetched(fetched):
    assert sorted(path.name for path in locate("someone/glm").glob("*.safetensors")) == [*WEIGHTS, "mtp.safetensors"]


def test_offline_a_cache_may_lack_what_is_not_read_but_no_settings(smollm2, tmp_path, monkeypatch):
    if smollm2.parent.name != "snapshots":
        pytest.skip("the model is not from the hub")
    repository = smollm2.parents[1]
    copy = shutil.copytree(
        repository, tmp_path / repository.name, symlinks=True, ignore=shutil.ignore_patterns("blobs")
    )
    (copy / "blobs").symlink_to(repository / "blobs")
    snapshot, model = copy / "snapshots" / smollm2.name, "/".join(repository.name.split("--")[1:])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (snapshot / "merges.txt").unlink()
    assert locate(model, download_dir=tmp_path) == snapshot
    assert Tokenizer(snapshot).encode("Hello") == Tokenizer(smollm2).encode("Hello")
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(CheckpointError, match="generation_config.json"):
        locate(model, download_dir=tmp_path)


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
