import pytest

from tests.support.serving import open_engine


@pytest.fixture(scope="module")
def engine(tiny, device):
    with open_engine(tiny, device, max_prefill_token_num=96) as engine:
        yield engine
