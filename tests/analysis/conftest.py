import pytest

from tests.support.stores import Tune


@pytest.fixture
def tune(capsys):
    return Tune(capsys)
