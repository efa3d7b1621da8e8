import pytest

from tests.pipeline.support import open_pipeline


@pytest.fixture(scope="module")
def pipe(tiny_chat):
    with open_pipeline(tiny_chat, max_batch_size=4) as opened:
        yield opened
