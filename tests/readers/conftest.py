import pytest

from shardmill.errors import Spelling, call_spelling


@pytest.fixture(autouse=True)
def settings_as_flags():
    """These tests expect messages as a command's user reads them."""
    with call_spelling(Spelling(as_flags=True)):
        yield
