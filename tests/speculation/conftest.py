from functools import cache

import numpy as np
import pytest

from tests.speculation.dflash import write_dflash
from tests.speculation.eagle3 import TARGET_LAYERS, write_eagle3
from tests.speculation.mtp import write_mtp
from tests.support.checkpoints import save_tensors, write_checkpoint


@pytest.fixture(scope="session")
def deep(make_checkpoint):
    """A target with enough layers for EAGLE-3's features."""
    return make_checkpoint(num_hidden_layers=TARGET_LAYERS, tokenizer=True)


@pytest.fixture(scope="session")
def eagle3(tmp_path_factory):
    return cache(lambda form: write_eagle3(tmp_path_factory.mktemp("eagle3"), form))


@pytest.fixture(scope="session")
def dflash(tmp_path_factory):
    return cache(lambda form: write_dflash(tmp_path_factory.mktemp("dflash"), form))


@pytest.fixture(scope="session")
def mtp(tmp_path_factory):
    return cache(lambda family: write_mtp(*map(tmp_path_factory.mktemp, ("mtp", "donor")), family))


@pytest.fixture(scope="session")
def near_copy(tiny_chat, tmp_path_factory):
    """`tiny_chat` with noise on its weights, so that it drafts rightly about two times in three."""
    directory, rng = tmp_path_factory.mktemp("near"), np.random.default_rng(0)
    write_checkpoint(directory, tokenizer=True)
    noisy = {name: tensor * rng.normal(1, 0.02, tensor.shape) for name, tensor in tiny_chat.tensors.items()}
    save_tensors(directory, {name: tensor.astype(np.float16) for name, tensor in noisy.items()})
    return directory
