import pytest

from tests.pipeline.support import open_pipeline
from tests.serve.support import serving


@pytest.fixture(scope="module")
def pipe(tiny_chat):
    with open_pipeline(tiny_chat) as opened:
        yield opened


@pytest.fixture(scope="module")
def served(pipe):
    with serving(pipe) as server:
        yield server
