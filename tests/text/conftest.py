import pytest

from tests.text.families import TAGS, write_tokenizer
from tests.text.forms import FORMS, write_form


@pytest.fixture(scope="session", params=FORMS)
def any_form(request, tmp_path_factory):
    return write_form(tmp_path_factory.mktemp("renamed"), request.param)


@pytest.fixture
def llama3(tmp_path):
    """A copy that the test may edit."""
    return write_form(tmp_path, "llama3")


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    """A tokenizer with a special token for each family's tags, and its grammar compiler."""
    return write_tokenizer(tmp_path_factory.mktemp("tagged"), TAGS)


@pytest.fixture(scope="session")
def untagged(tmp_path_factory):
    """The same, where tags are spelt with ordinary tokens."""
    return write_tokenizer(tmp_path_factory.mktemp("untagged"), [])
