import pytest

from tests.text.forms import FORMS, write_form


@pytest.fixture(scope="session", params=FORMS)
def any_form(request, tmp_path_factory):
    return write_form(tmp_path_factory.mktemp("renamed"), request.param)


@pytest.fixture
def llama3(tmp_path):
    """A copy that the test may edit."""
    return write_form(tmp_path, "llama3")
