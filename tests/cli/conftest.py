import shlex

import pytest

from tests.support.commands import tmcy  # noqa: F401  (a fixture)


@pytest.fixture(scope="session")
def model(tiny_chat):
    """The arguments that open the tiny model with little memory."""
    return [
        str(tiny_chat.path),
        *shlex.split("--device cpu --session-len 256 --max-batch-size 4 --cache-max-entry-count 16"),
    ]
